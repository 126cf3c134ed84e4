"""Few combinations that together hold every pair of two factors' values."""

import itertools
import random

TRIES = 50


def pairs_of(row: dict) -> set:
    return set(itertools.combinations(row.items(), 2))


def covering(factors: dict, fit) -> list[dict]:
    """`fit(a, b)` says whether two (factor, value) items can go together."""
    wanted = [
        (a, b)
        for one, other in itertools.combinations(factors, 2)
        for a, b in itertools.product(*([(k, v) for v in factors[k]] for k in (one, other)))
        if fit(a, b)
    ]
    generator = random.Random(0)
    rows, covered = [], set()
    for pair in wanted:
        if pair in covered:
            continue
        drawn = (
            {name: generator.choice(list(values)) for name, values in factors.items()} | dict(pair)
            for _ in itertools.count()
        )
        fitting = (row for row in drawn if all(fit(*both) for both in pairs_of(row)))
        rows.append(
            max(itertools.islice(fitting, TRIES), key=lambda row: len(pairs_of(row) - covered))
        )
        covered |= pairs_of(rows[-1])
    assert covered == set(wanted)
    return rows
