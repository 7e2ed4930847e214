"""Define the rows of each benchmark suite."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from quant_pipeline.formats import FORMATS
from quant_pipeline.formats.folding import settled_fold

OURS = "quant-pipeline"
FOUR_BIT_FORMATS = ("nvfp4", "int4_awq", "mxfp4")
# The formats of the suites that take too long to run in every format.
MAIN_FORMATS = ("nvfp4", "int4_awq")
MORE_SAMPLES, SEEDS = 128, 3
BUDGETS = {"nvfp4": (5, 5.5, 6.5), "mxfp4": (5, 6), "int4_awq": (5,)}


@dataclass(frozen=True)
class Row:
    tool: str
    method: str
    format: str
    rotate: int | None = None
    bits: float | None = None
    max_kl: float | None = None
    # Overrides the protocol's number of samples.
    samples: int | None = None
    # Shuffles the calibration file's documents. 0 leaves them in order.
    seed: int = 0
    # For quant-pipeline's rows: whether they run with --fold or with --no-fold.
    fold: bool = False
    # Replaces `bits` by --active-bits, at the active bits that the row without it reached.
    active: bool = False
    # An engine that isn't configured only has its rules checked.
    engine: str | None = None

    @property
    def mixed(self) -> bool:
        return self.bits is not None or self.max_kl is not None

    @property
    def group(self) -> tuple[str, int | None]:
        """Rows are compared with those of the same group."""
        return self.format, self.rotate

    @property
    def spec(self) -> str:
        """The row's name without its budget. Rows that share it can share a calibration."""
        rotation = f"-rotate{self.rotate}" if self.rotate else ""
        samples = f"-{self.samples}samples" if self.samples else ""
        seed = f"-seed{self.seed}" if self.seed else ""
        method, engine = self.method + "-folded" * self.fold, f"-{self.engine}" * bool(self.engine)
        return f"{self.tool}-{method}-{self.format}{rotation}{samples}{seed}{engine}"

    @property
    def name(self) -> str:
        bits = f"-{self.bits:g}bits" if self.bits else ""
        limit = f"-{self.max_kl:g}kl" if self.max_kl else ""
        return self.spec + bits + limit + "-active" * self.active


def by_default(method: str, format: str, **settings: Any) -> Row:
    """Return quant-pipeline's row as it runs with neither --fold nor --no-fold."""
    return Row(OURS, method, format, fold=settled_fold(None, format), **settings)


def tuned(method: str, format: str, **settings: Any) -> Row:
    """Like `by_default`, but `best` and `max` fold at 4 bits, where folding lowers the error."""
    if method in ("best", "max") and FORMATS[format].weights.element.bits == 4:
        return Row(OURS, method, format, fold=True, **settings)
    return by_default(method, format, **settings)


def uniform_rows(format: str) -> Iterator[Row]:
    yield Row("llm-compressor", "gptq", format)
    if format in FOUR_BIT_FORMATS:
        yield Row("llm-compressor", "autoround", format)
    if format == "fp8":
        yield by_default("gptq", format)
    # At 8 bits, `max` is the same as `best`.
    for method in ("best", "max") if FORMATS[format].weights.element.bits == 4 else ("best",):
        yield from dict.fromkeys([by_default(method, format), tuned(method, format)])
    if format == "mxfp4":
        # Rotated rows are timed with the same load test as the others.
        yield by_default("best", format, rotate=32, engine="transformers")


def expert_rows(format: str) -> Iterator[Row]:
    if format in MAIN_FORMATS:
        yield from (by_default(method, format, engine="vllm") for method in ("best", "max"))


def active_rows(format: str) -> Iterator[Row]:
    if format == "nvfp4":
        for active in (False, True):
            yield by_default("gptq", format, bits=5, active=active, engine="vllm")


def mixed_rows(format: str) -> Iterator[Row]:
    """Yield the mixed-precision rows, each after the rows whose results it needs."""
    if format not in BUDGETS:
        return
    for method in ("gptq", "best"):
        yield from (tuned(method, format, bits=bits) for bits in (None, *BUDGETS[format]))
    if format == "nvfp4":
        yield from (tuned(method, format, max_kl=0.1) for method in ("gptq", "best"))
        yield tuned("max", format, bits=5.5)
        yield Row("modelopt", "auto_quantize", format, bits=5.5)
        yield from (Row("plans", method, format, bits=5.5) for method in ("gptq", "best"))
    if format == "mxfp4":
        yield Row("auto-round", "autoscheme", format, bits=5)


def rival_rows(format: str) -> Iterator[Row]:
    """Yield the peers at their strongest: with all of AutoRound's steps, and with more data."""
    if format not in MAIN_FORMATS:
        return
    yield from (Row("llm-compressor", "autoround_defaults", format), tuned("best", format))
    for method in ("gptq", "autoround"):
        yield Row("llm-compressor", method, format, samples=MORE_SAMPLES)
    yield tuned("best", format, samples=MORE_SAMPLES)


def noise_rows(format: str) -> Iterator[Row]:
    if format in MAIN_FORMATS:
        yield from (tuned("best", format, seed=seed) for seed in range(SEEDS))


# Each suite can be run without the others.
SUITES = {
    "uniform": uniform_rows,
    "experts": expert_rows,
    "active": active_rows,
    "rivals": rival_rows,
    "noise": noise_rows,
    "mixed": mixed_rows,
}
