"""Print the share of the recorded vectors that converts to each other system.

A case counts if its own system accepts it and it is not an unpooling. Run from the repository root:

    PYTHONPATH=tests python scripts/measure_conversion_coverage.py
"""

import argparse
import collections

from poolserve.porting.comparison import resolve_pooling
from poolserve.porting.search import find_best_matches
from poolserve.porting.sequence.conversion import find_sequence
from poolserve_client.dialects import SYSTEMS
from support import golden


def count_conversions(step: int) -> dict[str, collections.Counter[str]]:
    """Return the counts of every `step`-th case by target: all, by a layer, and by a sequence."""
    counts = {target: collections.Counter[str]() for target in SYSTEMS}
    for system in golden.SYSTEMS:
        cases = [case for case in golden.load_valid_cases(system) if not case[0].is_unpooling]
        for pooling, x in cases[::step]:
            source = resolve_pooling(pooling, x.shape, x.dtype)
            for target in SYSTEMS.keys() - {system}:
                has_layer = find_best_matches(source, target)[0].difference is None
                has_sequence = has_layer or find_sequence(source, target) is not None
                counts[target].update(cases=1, layer=has_layer, sequence=has_sequence)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", type=int, default=1, help="use every STEP-th case")
    counts = count_conversions(parser.parse_args().step)
    rows = {f"`{target}`": count for target, count in counts.items()}
    rows["all"] = sum(counts.values(), collections.Counter())
    print("| Target | Cases | One layer | One layer or a sequence |\n| --- | --- | --- | --- |")
    for name, count in rows.items():
        shares = (f"{count[key] / count['cases']:.0%}" for key in ("layer", "sequence"))
        print(f"| {name} | {count['cases']} | {' | '.join(shares)} |")


if __name__ == "__main__":
    main()
