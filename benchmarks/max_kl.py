"""Test whether `--max-kl` meets its limit on other draws of the data, and whether it wastes bits.

python -m benchmarks.max_kl MODEL TEXT.jsonl --max-kl 0.1 [other options of `run`]

Each draw is run again with 0.25 fewer bits per weight. If that also meets the limit, bits were
wasted.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

WASTE = 0.25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--max-kl", required=True)
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--first-draw", type=int, default=0)
    args, options = parser.parse_known_args()

    def run(folder: str, *budget: object) -> dict:
        words = [args.model, "--calibration", f"{folder}/text.jsonl", "--store", f"{folder}/store"]
        command = [sys.executable, "-m", "quant_pipeline", "run", *words, *options, "--json"]
        return json.loads(
            subprocess.run([*command, *map(str, budget)], stdout=subprocess.PIPE).stdout
        )

    print("| Draw | Status | Bits | KL | Corrected | KL with 0.25 bits less |")
    for draw in range(args.first_draw, args.draws):
        lines = args.text.read_text(encoding="utf-8").splitlines()
        random.Random(draw).shuffle(lines)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "text.jsonl").write_text("\n".join(lines), encoding="utf-8")
            found = run(folder, "--max-kl", args.max_kl)
            smaller = run(folder, "--bits", found["bits"] - WASTE) if found["bits"] else {}
        corrected = any(finding["rule"] == "plan-corrected" for finding in found["findings"])
        figures = (found["bits"], found["kl"], smaller.get("kl"))
        bits, kl, less = ("" if figure is None else f"{figure:#.3g}" for figure in figures)
        print(
            f"| {draw} | {found['status']} | {bits} | {kl} | {'yes' * corrected} | {less} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
