#!/usr/bin/env python3
"""`tour improve SEED` tries random changes to the tour in tour.json, and `tour length` prints how long it is."""

import json
import math
import random
import sys
from pathlib import Path

TRIES = 300
SAVED = Path("tour.json")
MAP = random.Random(0)
CITIES = [(MAP.random(), MAP.random()) for _ in range(60)]


def length(tour: list[int]) -> float:
    return sum(math.dist(CITIES[tour[stop - 1]], CITIES[city]) for stop, city in enumerate(tour))


def improve(tour: list[int], chance: random.Random) -> list[int]:
    for _ in range(TRIES):
        start, end = sorted(chance.sample(range(len(tour) + 1), 2))
        tour = min(tour, tour[:start] + tour[start:end][::-1] + tour[end:], key=length)
    return tour


if __name__ == "__main__":
    current = json.loads(SAVED.read_text()) if SAVED.exists() else list(range(len(CITIES)))
    match sys.argv[1:]:
        case ["improve", seed]:
            SAVED.write_text(json.dumps(improve(current, random.Random(seed))))
        case ["length"]:
            print(f"{length(current):.4f}")
        case _:
            sys.exit(__doc__)
