"""Damage healthy checkpoints at random, and count what `check --source --deep` reports.

python -m benchmarks.damage --cases 1000
"""

import argparse
import gc
import math
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.damage.cases import EXPORTS, Case, Checkpoints
from benchmarks.damage.kinds import KINDS


def row(label: str, cases: list[Case]) -> str:
    harmful = [case for case in cases if case.is_harmful]
    groups = (harmful, [case for case in harmful if math.isfinite(case.harm)], cases)
    cells = (f"{sum(case.is_reported for case in group)} of {len(group)}" for group in groups)
    return f"| {label} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=300_000)
    args = parser.parse_args()
    gc.set_threshold(100_000)
    with TemporaryDirectory() as folder:
        checkpoints, cases = Checkpoints(Path(folder), EXPORTS), []
        passing = sum(
            checkpoints.status(export, checkpoints.healthy(export)) == "passed"
            for export in EXPORTS
        )
        print(f"{passing} of {len(EXPORTS)} healthy checkpoints pass.", flush=True)
        for seed in range(args.first_seed, args.first_seed + args.cases):
            cases.append(case := checkpoints.case(seed))
            if case.is_harmful and not case.is_reported:
                print(f"Missed: {case}", flush=True)
    print("| Damage | Harmful | Harmful, and still loads | All |\n|---|---|---|---|")
    for kind in KINDS:
        print(row(kind, [case for case in cases if case.kind == kind]))
    print(row("Total", cases))


if __name__ == "__main__":
    main()
