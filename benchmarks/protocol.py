"""The settings and data that every row of one benchmark run shares.

`python -m benchmarks.protocol JSON` prints that protocol's calibration tokens.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from quant_pipeline.errors import Refusal

# The file in a work folder that holds the original model's predictions.
EXPECTED = "expected.safetensors"


@dataclass(frozen=True)
class Protocol:
    model: str
    calibration: str
    evaluation: str
    samples: int = 16
    length: int = 512
    windows: int = 8
    int4_group: int = 64
    device: str = "cpu"
    threads: int = 1
    widen: bool = False
    fuse: bool = False

    def calibration_tokens(self) -> list[list[int]]:
        """Return the tokens that `run` would use: each document's start, then later windows."""
        from quant_pipeline.data.gathering import gather_parts
        from quant_pipeline.data.parts import part_sizes
        from quant_pipeline.data.tokenizer import Tokenizer
        from quant_pipeline.hub.fetch import fetch_config, resolve_model
        from quant_pipeline.schema.request import Options

        folder, sizes = fetch_config(resolve_model(self.model)), part_sizes(self.samples)
        options, tokenizer = Options(calibration=[self.calibration]), Tokenizer(folder, False)
        parts, _ = gather_parts(options, sizes, self.length, folder, tokenizer, "cpu")
        return [sequence.tolist() for sequence in parts["calibration"].sequences]

    def evaluation_tokens(self) -> list[list[int]]:
        return self._openings(Path(self.evaluation), self.windows)

    def development_tokens(self) -> list[list[int]]:
        """Return tuning data from the calibration file's later documents, never the evaluation
        data.
        """
        return self._openings(Path(self.calibration), self.samples + self.windows)[self.samples :]

    def _openings(self, file: Path, count: int) -> list[list[int]]:
        """Return the first `length` tokens of the first `count` documents that are long enough."""
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self.model)
        openings = []
        for line in file.read_text(encoding="utf-8").splitlines():
            ids = tokenizer(json.loads(line)["text"], truncation=True, max_length=self.length)
            if len(ids.input_ids) == self.length:
                openings.append(ids.input_ids)
            if len(openings) == count:
                return openings
        raise Refusal(
            f"{file} has {len(openings)} documents of {self.length} tokens, not {count}.",
            "Give a longer file, or lower --length.",
        )


if __name__ == "__main__":
    print(json.dumps(Protocol(**json.loads(sys.argv[1])).calibration_tokens()))
