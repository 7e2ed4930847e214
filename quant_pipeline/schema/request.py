"""The options of a run: one definition for the command line, run config and the watch list."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from quant_pipeline.errors import Refusal
from quant_pipeline.formats import ALL, FORMATS, SOURCE, parse_format
from quant_pipeline.formats.folding import formerly_folded, settled_fold
from quant_pipeline.formats.pins import HEAD, ROLES, Pin, parse_pin
from quant_pipeline.schema.device_names import parse_devices
from quant_pipeline.schema.output_names import parse_output

MAX_SAMPLES = 65_536
MAX_LENGTH = 262_144
# Options that mean nothing without a task.
FOR_TASKS = ("min_recovery", "task_limit", "task_path")
# These decide whether a run starts and where its result goes, and never what a stage makes.
UNREAD = {"ignore_estimates", "promote", "trial", "output", "public"}

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def _share(text: Any) -> float:
    """A bare 1 or 5 could be a percentage or a factor, so only a fraction goes without the sign."""
    if isinstance(text, float) and 0 <= text <= 1:
        return text
    match = re.fullmatch(r"(\d*\.?\d+) ?%|(0|0?\.\d+|1\.0+)", str(text).strip())
    if not match:
        example = f"{text}%" if re.fullmatch(r"\d\d?(\.\d*)?", str(text)) else "12.5% or 0.125"
        raise ValueError(f"should be a share, such as {example}")
    if match[1] and float(match[1]) > 100:
        raise ValueError("should be at most 100%")
    return round(float(match[1]) / 100, 10) if match[1] else float(match[2])


Share = Annotated[float, BeforeValidator(_share), Field(le=1)]


class Options(BaseModel):
    """How to quantize, whatever the model and format."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    engine: list[str] = Field(
        default=["transformers"],
        min_length=1,
        description="Engines to serve on, as NAME[@VERSION]: transformers, trtllm, vllm, sglang. "
        "If none is named, the first of transformers, vllm, sglang and trtllm that can serve it.",
    )
    calibration: list[str] = Field(
        default=["self"],
        min_length=1,
        description="Calibration text: self (the model writes it), a file, a folder, an s3:// URL "
        "or a hub data set. Several sources are mixed.",
    )
    column: str | None = Field(default=None, description="The column that holds the text.")
    samples: int | None = Field(
        default=None,
        ge=1,
        le=MAX_SAMPLES,
        description="Calibration sequences: by default 256 on a GPU, 16 on a CPU.",
    )
    length: int | None = Field(
        default=None,
        ge=8,
        le=MAX_LENGTH,
        description="Tokens in each sequence: by default 2048 on a GPU, 512 on a CPU.",
    )
    evaluation: str | None = Field(
        default=None, description="Fixed text to score on, in place of held-out calibration text."
    )
    method: Literal["rtn", "gptq", "best", "max"] = Field(
        default="best",
        description="Ranges only, fast error compensation, a sequential fit, or that fit guided by "
        "the whole model's loss, which is the most accurate and the slowest.",
    )
    fold: bool | None = Field(
        default=None,
        description="Fold smoothing scales into the norms and weights. That lowers the error at 4 "
        "bits, but the original's LoRA adapters no longer work. Only int4_awq folds by default.",
    )
    bits: Positive | None = Field(
        default=None, description="A mixed-precision budget, in mean bits a weight."
    )
    max_kl: Positive | None = Field(
        default=None, description="Find the smallest plan whose KL divergence is within this."
    )
    scorer: Literal["streamed", "auto_quantize"] = Field(
        default="streamed", description="How the search scores each layer's sensitivity."
    )
    kv_cache: Literal["fp8"] | None = Field(
        default=None, description="Calibrate scales for a quantized key-value cache."
    )
    rotate: int | None = Field(default=None, description="Size of an online Hadamard rotation.")
    tp: PositiveInt = Field(default=1, description="Tensor-parallel size to be valid for.")
    gpu: str | None = Field(
        default=None, description="The GPU that will serve it: a name or a compute capability."
    )
    exclude: list[str] = Field(default=[], description="Globs of layers to leave alone.")
    layer: list[str] = Field(
        default=[],
        description="Another format, or none, for some layers, as WHICH=FORMAT. WHICH is a glob, "
        f"{', '.join(ROLES)}, first:N or last:N. The last match wins.",
    )
    device: str = Field(
        default="auto",
        description="Where to compute: auto (one free GPU), cpu or cuda:N. Several GPUs share the "
        "work with a list, such as cuda:0,cuda:1, or with all. cpu,cpu does so on the CPU.",
    )
    require_ran: bool = Field(default=False, description="Fail unless every engine really ran.")
    concurrency: list[PositiveInt] = Field(
        default=[1, 4, 16], min_length=1, description="Concurrent requests in a load test."
    )
    max_first_token_ms: Positive | None = Field(
        default=None, description="Limit on the p99 time to first token."
    )
    max_token_ms: Positive | None = Field(
        default=None, description="Limit on the p99 time per token."
    )
    min_tokens_per_second: Positive | None = Field(
        default=None, description="Lower limit on peak throughput."
    )
    compare_original: bool = Field(default=False, description="Load-test the original model too.")
    task: list[str] = Field(
        default=[], description="lm-eval tasks on which to score the original and the checkpoint."
    )
    task_path: str | None = Field(default=None, description="A folder of your own lm-eval tasks.")
    task_limit: PositiveInt | None = Field(
        default=None, description="Score only so many items of each task."
    )
    min_recovery: Share | None = Field(
        default=None, description="The least share of the original's score on each task, as 99%."
    )
    answers: PositiveInt | None = Field(
        default=None,
        le=MAX_SAMPLES,
        description="Compare the length of the answers to so many prompts with the original's.",
    )
    answer_tokens: PositiveInt | None = Field(
        default=None,
        le=MAX_LENGTH,
        description="The cap on those answers: by default 4096 tokens on a GPU, 256 on a CPU.",
    )
    max_length_increase: Share | None = Field(
        default=None, description="How much longer than the original's answers may be, as 10%."
    )
    ignore_estimates: bool = Field(
        default=False, description="Start even if memory or disk is estimated to be too small."
    )
    trust_remote_code: bool = Field(default=False, description="Let the model's own code run.")
    promote: bool = Field(
        default=False,
        description="Publish the result even if a limit is undecided, or if the model is watched "
        "with other options. A check that failed still stops it.",
    )
    trial: bool = Field(default=False, description="Make and check it, but move no pointer.")
    output: str | None = Field(
        default=None,
        description="Also release it to a folder, hf://org/name or s3://bucket/prefix. "
        "{model} and {format} are filled in.",
    )
    public: bool = Field(default=False, description="Make the repository on the hub public.")

    @field_validator("calibration", "exclude", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        # A path or a glob may hold a comma, so these are never split.
        items = [value] if isinstance(value, str | Path) else value
        return list(map(cls._path_as_text, items)) if isinstance(items, list | tuple) else items

    @field_validator("layer", mode="before")
    @classmethod
    def _pins_as_texts(cls, value: Any) -> Any:
        """YAML and Python would write `{experts: nvfp4}`, alone or in a list."""
        texts = []
        for item in value if isinstance(value, list | tuple) else [value]:
            is_mapping = isinstance(item, Mapping)
            texts += [f"{key}={item[key]}" for key in item] if is_mapping else [item]
        return texts

    @field_validator("layer")
    @classmethod
    def _one_spelling(cls, texts: list[str]) -> list[str]:
        with _as_invalid():
            return [str(parse_pin(text)) for text in texts]

    @field_validator("task", mode="before")
    @classmethod
    def _task_names(cls, value: Any) -> list[str]:
        """lm-eval's names have capitals of their own."""
        texts = value if isinstance(value, list | tuple) else [value]
        names = (name.strip() for text in texts for name in str(text).split(","))
        return [*dict.fromkeys(filter(None, names))]

    @field_validator("min_recovery")
    @classmethod
    def _not_a_slip(cls, least: float | None) -> float | None:
        """0.99% is one sign away from 0.99, and would pass any checkpoint."""
        if least and least <= 0.01:
            raise ValueError(f"should be over 1%, such as {10_000 * least:g}%")
        return least

    @field_validator("output")
    @classmethod
    def _known_output(cls, text: str | None) -> str | None:
        with _as_invalid():
            return text if text is None else parse_output(text)

    @field_validator("evaluation", "task_path", "output", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        # Absolute, or a file named `self` would stand for the model's own text.
        return str(value.expanduser().absolute()) if isinstance(value, Path) else value

    @field_validator("engine", "concurrency", mode="before")
    @classmethod
    def _comma_separated(cls, value: Any) -> list[str]:
        return split_commas(value if isinstance(value, list | tuple) else [value])

    @field_validator("device", mode="before")
    @classmethod
    def _list_as_text(cls, value: Any) -> str:
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)

    @field_validator("method", "scorer", "kv_cache", "gpu", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> str | None:
        return None if value is None else str(value).strip().lower()

    @field_validator("calibration")
    @classmethod
    def _expand_sources(cls, sources: list[str]) -> list[str]:
        return [_clean_source(source) for source in sources]

    @field_validator("evaluation")
    @classmethod
    def _expand_source(cls, source: str | None) -> str | None:
        return None if source is None else _clean_source(source)

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        with _as_invalid():
            return ",".join(parse_devices(device))

    @field_validator("rotate")
    @classmethod
    def _power_of_two(cls, size: int | None) -> int | None:
        if size is not None and (size < 2 or size.bit_count() != 1):
            raise ValueError("should be a power of two, such as 32 or 128")
        return size

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if self.bits is not None and self.max_kl is not None:
            raise ValueError("--bits and --max-kl each choose the plan, so only one can be given")
        if self.trial and self.promote:
            raise ValueError(
                "--trial moves no pointer and --promote does, so only one can be given"
            )
        return self

    @property
    def measures_answers(self) -> bool:
        return any([self.answers, self.answer_tokens, self.max_length_increase is not None])

    @property
    def has_tasks_or_answers(self) -> bool:
        return bool(self.task) or self.measures_answers

    @property
    def has_budget(self) -> bool:
        return self.bits is not None or self.max_kl is not None

    @property
    def pins(self) -> list[Pin]:
        return [parse_pin(text) for text in self.layer]

    def calibrated_formats(self, format: str) -> set[str]:
        """The decoder's formats, or none if a request without `fold` rounded them without text.

        Among the formats that `rtn` smoothed, only `w4a8` could do without text. It needed some
        for a search, a cache, or an input scale, which TensorRT-LLM's layout always stores.
        """
        formats = {format, *(pin.format for pin in self.pins)} - {SOURCE}
        read_text = (
            self.method != "rtn"
            or self.has_budget
            or self.kv_cache
            or any(name == "int4_awq" or FORMATS[name].has_input_scale for name in formats)
            or any(engine.startswith("trtllm") for engine in self.engine)
        )
        in_decoder = {format, *(pin.format for pin in self.pins if pin.which != HEAD)} - {SOURCE}
        return in_decoder if read_text else set()


class Request(Options):
    """One partition's frozen request. `samples`, `length` and `fold` are filled in by then."""

    model: str
    revision: str
    format: str
    # If no engine was named and the usual one can't serve the result: why not.
    engine_reason: str | None = None
    fold: bool = False

    @model_validator(mode="before")
    @classmethod
    def _settle_fold(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"fold": settled_fold(fields.get("fold"), fields.get("format", ""))}

    @classmethod
    def from_stored(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**with_stored_fold(fields))


def with_stored_fold(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A request that was stored without `fold` left that to its method, not to the default."""
    options = Options.model_construct(**fields)
    fold = formerly_folded(options.method, options.calibrated_formats(fields["format"]))
    return {"fold": fold, **fields}


def parse_options(values: Mapping[str, Any]) -> Options:
    """Options from what a user gave, or a refusal that names the first mistake."""
    for name, value in values.items():
        # An unset shell variable gives this, and `--min-recovery ""` must not drop the gate.
        if name in Options.model_fields and value in ("", ("",)):
            raise Refusal(f"{flag(name)} is empty.", "Give it a value, or leave it out.")
    try:
        return Options.model_validate(values)
    except ValidationError as error:
        mistake = error.errors()[0]
        if mistake["type"] == "explained":
            raise Refusal(**mistake["ctx"]) from None
        reason = re.sub(r"^(Value error,|Input|List) ", "", mistake["msg"])
        see_help = "`quant-pipeline run --help` describes every option."
        if not mistake["loc"]:
            raise Refusal(f"{reason}.", "Leave one of them out.") from None
        name = str(mistake["loc"][0])
        if mistake["type"] == "extra_forbidden":
            close = difflib.get_close_matches(name, Options.model_fields, n=1)
            fix = f"Did you mean {close[0]}?" if close else see_help
            raise Refusal(f"There is no option {name!r}.", fix) from None
        cause = f"{flag(name)} can't be {mistake['input']!r}: it {reason}."
        raise Refusal(cause, see_help) from None


def parse_formats(values: Sequence[str]) -> list[str]:
    """Format names from `["NVFP4,int4-awq"]` or `["all"]`."""
    names = split_commas(values)
    if not names:
        raise Refusal("No format was given.", f"Choose from {', '.join(FORMATS)}, or all.")
    each = (ALL if name == "all" else [parse_format(name)] for name in names)
    return list(dict.fromkeys(name for some in each for name in some))


def flag(option: str) -> str:
    """An option's name as it is typed."""
    return "--" + option.replace("_", "-")


def split_commas(values: Sequence[Any]) -> list[str]:
    """The distinct lower-case items of `["a,B", "c"]`, in order."""
    items = (item.strip().lower() for value in values for item in str(value).split(","))
    return list(dict.fromkeys(item for item in items if item))


@contextmanager
def _as_invalid() -> Iterator[None]:
    """Lets pydantic collect a refusal with the other options' mistakes."""
    try:
        yield
    except Refusal as refusal:
        raise PydanticCustomError("explained", "{cause} {fix}", vars(refusal)) from None


def _clean_source(source: str) -> str:
    source = source.strip()
    if not source:
        raise ValueError("should name a source")
    if re.match(r"\w+://[^/]*:.*@", source):
        # Not a ValueError, whose message would quote it. Options are kept in the run history.
        raise Refusal("A source's URL holds a password.", "Put credentials in the environment.")
    if source.lower() == "self":
        return "self"
    return str(Path(source).expanduser()) if source.startswith("~/") else source
