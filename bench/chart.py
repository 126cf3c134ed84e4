"""Draws docs/performance.svg from the first table of docs/performance.md."""

import itertools
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
COLOURS = ("#1f6feb", "#8c959f", "#c9d1d9")
LEFT, LONGEST, WIDTH = 250, 330, 760
BAR, GAP = 16, 14


def read_table() -> list[list[str]]:
    lines = (DOCS / "performance.md").read_text().splitlines()
    start = next(i for i, line in enumerate(lines) if line.startswith("|"))
    rows = itertools.takewhile(bool, lines[start:])
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows]


def main() -> None:
    header, _, *rows = read_table()
    shapes, y = [], GAP
    for work, _, *cells in rows:
        shapes.append(f'<text x="10" y="{y + BAR - 4}">{work}</text>')
        rates = [float(cell.replace(",", "") or 0) for cell in cells]
        for engine, cell, rate, colour in zip(header[2:], cells, rates, COLOURS, strict=True):
            if not rate:
                continue
            length = round(LONGEST * rate / max(rates))
            shapes += [
                f'<rect x="{LEFT}" y="{y}" width="{length}" height="{BAR - 2}" fill="{colour}"/>',
                f'<text x="{LEFT + length + 6}" y="{y + BAR - 4}">{cell} {engine}</text>',
            ]
            y += BAR
        y += GAP
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" '
        'font-family="sans-serif" font-size="13">\n<rect width="100%" height="100%" fill="white"/>'
    )
    (DOCS / "performance.svg").write_text("\n".join([opening, *shapes, "</svg>\n"]))


if __name__ == "__main__":
    main()
