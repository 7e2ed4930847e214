"""The settings and data that every row of one benchmark run shares.

`python -m benchmarks.protocol JSON` checks that protocol's data, and prints its calibration tokens.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from quant_pipeline.errors import Refusal

# The file in a work folder that holds the original model's logits.
EXPECTED = "expected.safetensors"


@dataclass(frozen=True)
class Protocol:
    model: str
    calibration: str
    evaluation: str
    samples: int = 16
    length: int = 512
    windows: int = 40
    int4_group: int = 64
    device: str = "cpu"
    threads: int = 1
    # The number of rows that run at once, which affects their times.
    jobs: int = 1
    widen: bool = False
    fuse: bool = False

    def calibration_tokens(self) -> list[list[int]]:
        """Return the tokens that `run` would use: each document's start, then later windows."""
        return self._tokens("calibration", calibration=[self.calibration], samples=self.samples)

    def evaluation_tokens(self) -> list[list[int]]:
        """Return the tokens that `compare` would score."""
        return self._tokens("held_out", evaluation=self.evaluation, samples=self.windows)

    def development_tokens(self) -> list[list[int]]:
        """Return tuning data from the calibration file's later documents.

        The evaluation file is never used for tuning.
        """
        later = Path(self.calibration).read_text(encoding="utf-8").splitlines()[self.samples :]
        with TemporaryDirectory() as folder:
            file = Path(folder, "development.jsonl")
            file.write_text("\n".join(later), encoding="utf-8")
            return self._tokens("held_out", evaluation=str(file), samples=self.windows)

    def _tokens(self, part: str, **settings: Any) -> list[list[int]]:
        from quant_pipeline.data.dataset import build_dataset, load_tokens
        from quant_pipeline.hub.fetch import fetch_config, resolve_model
        from quant_pipeline.schema.request import Options

        config = fetch_config(resolve_model(self.model))
        options = Options(length=self.length, **settings)
        with TemporaryDirectory() as folder:
            build_dataset(options, config, Path(folder), "cpu", only_evaluation=part == "held_out")
            tokens = load_tokens(Path(folder), part).tolist()
        if len(tokens) < settings["samples"]:
            raise Refusal(
                f"The {part.replace('_', '-')} data fills {len(tokens)} windows of "
                f"{self.length} tokens, not {settings['samples']}.",
                "Give a longer file, or lower --length.",
            )
        return tokens


if __name__ == "__main__":
    protocol = Protocol(**json.loads(sys.argv[1]))
    try:
        protocol.evaluation_tokens()
        print(json.dumps(protocol.calibration_tokens()))
    except Refusal as refusal:
        sys.exit(str(refusal))
