"""Runs clang-format, clang-tidy, ruff and mypy. Started by lint.sh, in the prefix that has them."""

import argparse
import functools
import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLS = Path(sys.prefix) / "bin"
SYCL = ROOT / "src/backends/xpu/sycl"
CXX_SUFFIXES = {".h", ".cc", ".cuh", ".cu"}
INCLUDE = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)


def list_files(paths: list[Path]) -> list[Path]:
    """The files under `paths` that git tracks or would track."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--"]
    listing = subprocess.check_output([*command, *paths], cwd=ROOT, text=True)
    return sorted(ROOT / name for name in listing.split("\0") if (ROOT / name).is_file())


def run_tool(name: str, options: list[str], files: list[Path]) -> bool:
    return not files or subprocess.run([TOOLS / name, *options, *files], cwd=ROOT).returncode == 0


@functools.cache
def direct_includes(file: Path) -> list[Path]:
    folders = [file.parent, ROOT / "src", ROOT / "tests"]
    candidates = (folder / name for name in INCLUDE.findall(file.read_text()) for folder in folders)
    return [path.resolve() for path in candidates if path.is_file()]


def result_key(file: Path, command: str) -> str:
    """A digest of all that clang-tidy's verdict depends on, whatever the checkout's path.

    Prefixes are named after their pins, so their paths stand for the tool and library versions.
    """
    inputs = {file}
    pending = [file]
    while pending:
        found = set(direct_includes(pending.pop())) - inputs
        inputs |= found
        pending += found
    digest = hashlib.sha256(f"{TOOLS} {command.replace(str(ROOT), '')}".encode())
    for path in [ROOT / ".clang-tidy", *sorted(inputs)]:
        digest.update(f"\0{path.relative_to(ROOT)}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def tidy_file(file: Path, command: str, build: Path, cache: Path) -> bool:
    passed = cache / result_key(file, command)
    if passed.exists():
        return True
    prefix = Path(command.split()[0]).parent.parent
    extra = [
        f"--sysroot={prefix}/x86_64-conda-linux-gnu/sysroot",
        f"--gcc-toolchain={prefix}",
        # Warnings are the real compiler's job, and one Highway target is as good as all of them.
        "-w",
        "-DHWY_COMPILE_ONLY_STATIC",
        "-march=sapphirerapids",
    ]
    result = subprocess.run(
        [TOOLS / "clang-tidy", "--quiet", "-p", build, *(f"--extra-arg={x}" for x in extra), file],
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        print(result.stdout + result.stderr, end="", flush=True)
        return False
    passed.touch()
    return True


def tidy(files: list[Path], build: Path, cache: Path) -> bool:
    """Checks source files, and through them the headers that they include."""
    if not files:
        return True
    database = build / "compile_commands.json"
    if not database.exists():
        sys.exit(f"{database} is missing. Run scripts/build.sh, or name a build folder with --dir.")
    commands = {Path(entry["file"]): entry["command"] for entry in json.loads(database.read_text())}
    # Its toolchain is too large to install only for this.
    needs_sycl = [file for file in files if file.is_relative_to(SYCL) and file not in commands]
    if needs_sycl:
        print(f"clang-tidy passes over {SYCL}, since {build} was configured without --xpu.")
        files = [file for file in files if file not in needs_sycl]
    unbuilt = [file for file in files if file not in commands]
    for file in unbuilt:
        print(
            f"{file} is not part of {build}. Build there first, with --cuda if the file needs it."
        )
    cache.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        built = [file for file in files if file in commands]
        results = list(pool.map(lambda file: tidy_file(file, commands[file], build, cache), built))
    return all(results) and not unbuilt


def main() -> None:
    parser = argparse.ArgumentParser(prog="lint.sh")
    parser.add_argument("paths", nargs="*", type=Path, default=[ROOT], help="files and folders")
    parser.add_argument("--fix", action="store_true", help="format, instead of checking")
    parser.add_argument("--dir", type=Path, default=ROOT / "build", help="the build folder")
    parser.add_argument("--cache", type=Path, required=True, help=argparse.SUPPRESS)
    args = parser.parse_args()

    for path in args.paths:
        if not path.exists():
            parser.error(f"{path} does not exist")
    files = list_files([path.resolve() for path in args.paths])
    cxx = [file for file in files if file.suffix in CXX_SUFFIXES]
    python = [file for file in files if file.suffix == ".py"]
    if args.fix:
        results = {
            "clang-format": run_tool("clang-format", ["-i"], cxx),
            "ruff format": run_tool("ruff", ["format", "--quiet"], python),
            "ruff": run_tool("ruff", ["check", "--quiet", "--fix"], python),
        }
    else:
        typed = [file for file in python if not file.is_relative_to(ROOT / "tests")]
        sources = [file for file in cxx if file.suffix == ".cc"]
        results = {
            "clang-format": run_tool("clang-format", ["--dry-run", "--Werror"], cxx),
            "ruff format": run_tool("ruff", ["format", "--quiet", "--diff"], python),
            "ruff": run_tool("ruff", ["check", "--quiet"], python),
            "mypy": run_tool("mypy", ["--no-error-summary"], typed),
            "clang-tidy": tidy(sources, args.dir.resolve(), args.cache),
        }
    if failed := [name for name, passed in results.items() if not passed]:
        sys.exit(f"lint failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
