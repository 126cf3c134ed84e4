"""Installs exact conda-forge pins with py-rattler, for machines without micromamba."""

import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def main(prefix: str, pins: list[str]) -> None:
    specs = ["{} =={} {}".format(*pin.split("=")) for pin in pins]  # Name, version and build.
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2:]))
