"""Draws the ratios of `aenv bench --json` as SVG, each labelled with its file's name.

python3 tests/bench/plot.py heaps.json floor.json snapshots.json > docs/ratios.svg
"""

import json
import sys
from html import escape
from pathlib import Path

LEFT, SCALE, ROW = 400, 120, 26


def main() -> None:
    rows = [row | {"run": file.stem} for file in map(Path, sys.argv[1:]) for row in json.loads(file.read_text())]
    width, height = LEFT + round(SCALE * max(row["ratio"] for row in rows)) + 60, ROW * len(rows) + 34
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif">')
    print(f'<rect width="{width}" height="{height}" fill="white"/><g font-size="13">')
    for index, row in enumerate(rows):
        top, length = 8 + ROW * index, round(SCALE * row["ratio"])
        label = escape(f"{row['run']}: {row['name']} / {row['baseline']}")
        print(f'<text x="{LEFT - 8}" y="{top + 14}" text-anchor="end">{label}</text>')
        print(f'<rect x="{LEFT}" y="{top}" width="{length}" height="18" fill="#5b8fe0"/>')
        print(f'<text x="{LEFT + length + 6}" y="{top + 14}">{row["ratio"]:.2f}</text>')
    print(f'<path d="M{LEFT + SCALE} 4V{height - 22}" stroke="black" stroke-dasharray="3"/>')
    print(f'<text x="{LEFT + SCALE}" y="{height - 8}" text-anchor="middle">the baseline</text></g></svg>')


if __name__ == "__main__":
    main()
