"""The options of a run, defined once for the command line, run config and the watch list."""

import dataclasses
import difflib
import os
import re
import shlex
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
from quant_pipeline.schema.deployment import MIN_CONTEXT, Deployment, parse_engine_arg
from quant_pipeline.schema.device_names import parse_devices
from quant_pipeline.schema.output_names import parse_output

MAX_SAMPLES = 65_536
MAX_LENGTH = 262_144
MAX_REPEATS = 1024
# Each of these starts a search. Giving any of them replaces all that a default or a recipe set.
BUDGETS = ("bits", "active_bits", "max_kl")
DEPLOYMENT = tuple(field.name for field in dataclasses.fields(Deployment))
# These options have no effect without `--task`.
FOR_TASKS = ("min_recovery", "task_limit", "task_path", "task_repeats", "task_chat")
# These options decide whether a run starts and where its result goes. They never change a stage's
# output, so they are in no cache key.
UNREAD = {"ignore_estimates", "promote", "trial", "output", "public"}

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def _share(text: Any) -> float:
    """Parse a share written as `99%` or `0.99`.

    A bare 1 or 5 is rejected, because it could be either a percentage or a factor.
    """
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
    """The options that say how to quantize, apart from the model and the format."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    engine: list[str] = Field(
        default=["transformers"],
        min_length=1,
        description="The engines that must serve the checkpoint, as NAME[@VERSION]: "
        "transformers, trtllm, vllm, sglang. The default is the first of "
        "transformers, vllm, sglang and trtllm that supports it.",
    )
    calibration: list[str] = Field(
        default=["self"],
        min_length=1,
        description="The calibration data: self (text that the model generates), a file, a "
        "folder, an s3:// URL or a Hugging Face data set. Several sources are mixed. A model that "
        "is too large to generate gets UltraChat 200k by default.",
    )
    column: str | None = Field(default=None, description="The data's column that holds the text.")
    samples: int | None = Field(
        default=None,
        ge=1,
        le=MAX_SAMPLES,
        description="The number of calibration sequences. The default is 256 on a GPU and 16 on "
        "a CPU.",
    )
    length: int | None = Field(
        default=None,
        ge=8,
        le=MAX_LENGTH,
        description="The number of tokens in each sequence. The default is 2048 on a GPU and 512 "
        "on a CPU.",
    )
    evaluation: str | None = Field(
        default=None,
        description="Evaluation data on which to measure KL divergence. By default, part of the "
        "calibration data is held out for that.",
    )
    method: Literal["rtn", "gptq", "best", "max"] = Field(
        default="best",
        description="The algorithm. rtn rounds to nearest. gptq is fast GPTQ. best also corrects "
        "each linear layer for the error of the layers before it. max adds gradients "
        "of the whole model's loss to that, and is the most accurate and the slowest.",
    )
    fold: bool | None = Field(
        default=None,
        description="Fold smoothing scales (as in AWQ and SmoothQuant) into the norms and "
        "weights. That lowers the error at 4 bits, but the original's LoRA adapters "
        "no longer work. Only int4_awq folds by default.",
    )
    bits: Positive | None = Field(
        default=None,
        description="Search for the best mixed-precision plan within this many bits per weight, "
        "on average.",
    )
    active_bits: Positive | None = Field(
        default=None,
        description="Search for the best plan within this many bits per weight that decoding one "
        "token reads. A routed expert counts by its share of the tokens. It may be combined with "
        "--bits.",
    )
    max_kl: Positive | None = Field(
        default=None,
        description="Search for the smallest mixed-precision plan whose KL divergence is at most "
        "this.",
    )
    scorer: Literal["streamed", "auto_quantize"] = Field(
        default="streamed",
        description="How the mixed-precision search scores each layer's sensitivity.",
    )
    kv_cache: Literal["fp8", "none"] | None = Field(
        default=None,
        description="Calibrate scales for a quantized KV cache. none overrides --like.",
    )
    rotate: int | None = Field(
        default=None, description="The block size of an online Hadamard rotation."
    )
    tp: PositiveInt = Field(
        default=1, description="The tensor-parallel size that the checkpoint must support."
    )
    ep: bool = Field(
        default=False,
        description="Serve with expert parallelism, so that each of the --tp ranks holds whole "
        "experts.",
    )
    context: int | None = Field(
        default=None,
        ge=MIN_CONTEXT,
        description="The context length that will be served, in tokens. By default the engine "
        "chooses it.",
    )
    engine_arg: list[str] = Field(
        default=[],
        description="More arguments for the engine's server, such as '--reasoning-parser qwen3'. "
        "With several engines, start with the engine's name and a colon.",
    )
    adapter: list[str] = Field(
        default=[],
        description="Folders of LoRA adapters that must work on the checkpoint. For a folded "
        "checkpoint they are converted, and released beside the weights.",
    )
    gpu: str | None = Field(
        default=None,
        description="The GPU that will serve the checkpoint, as a name or a compute capability.",
    )
    exclude: list[str] = Field(default=[], description="Globs of layers to leave alone.")
    dequantize: bool = Field(
        default=False,
        description="Write the layers that are left alone in 16 bits, even if the source holds "
        "them quantized. By default they stay as released.",
    )
    layer: list[str] = Field(
        default=[],
        description="Give some layers another format, or none, as WHICH=FORMAT. WHICH is a glob, "
        f"{', '.join(ROLES)}, first:N, last:N, mtp or mtp.WHICH. The last match wins.",
    )
    like: str | None = Field(
        default=None,
        description="Take the format, each layer's format and the KV cache from the config of a "
        "quantized checkpoint: a hub id, a folder or an s3:// URL. Other options override it.",
    )
    device: str = Field(
        default="auto",
        description="Where to compute: auto (one free GPU), cpu or cuda:N. To spread the work "
        "over several GPUs, give all or a list such as cuda:0,cuda:1. cpu,cpu "
        "spreads it over CPU processes.",
    )
    require_ran: bool = Field(
        default=False,
        description="Fail unless every engine served the checkpoint with its own kernels "
        "(verdict ran).",
    )
    concurrency: list[PositiveInt] = Field(
        default=[1, 4, 16],
        min_length=1,
        description="The numbers of concurrent requests to load-test with.",
    )
    max_first_token_ms: Positive | None = Field(
        default=None, description="Fail if the p99 time to first token is above this."
    )
    max_token_ms: Positive | None = Field(
        default=None, description="Fail if the p99 time per output token is above this."
    )
    min_tokens_per_second: Positive | None = Field(
        default=None, description="Fail if the peak throughput is below this."
    )
    compare_original: bool = Field(default=False, description="Load-test the original model too.")
    original_tp: PositiveInt | None = Field(
        default=None,
        description="The tensor-parallel size with which to serve the original, which may need "
        "more GPUs than the checkpoint. The default is --tp.",
    )
    task: list[str] = Field(
        default=[], description="lm-eval tasks on which to score the original and the checkpoint."
    )
    task_path: str | None = Field(
        default=None, description="A folder of your own lm-eval task definitions."
    )
    task_limit: PositiveInt | None = Field(
        default=None, description="Score at most this many items of each task."
    )
    task_repeats: PositiveInt | None = Field(
        default=None,
        le=MAX_REPEATS,
        description="Sample this many answers to each item, and score their mean.",
    )
    task_chat: bool | None = Field(
        default=None,
        description="Put tasks to the model with its chat template and its own sampling settings, "
        "and leave its reasoning out of the score. The default is to, if it has a template.",
    )
    min_recovery: Share | None = Field(
        default=None,
        description="The share of the original's score that each task must reach, such as 99%.",
    )
    answers: PositiveInt | None = Field(
        default=None,
        le=MAX_SAMPLES,
        description="Generate answers to this many prompts, and compare their length with the "
        "original's.",
    )
    answer_tokens: PositiveInt | None = Field(
        default=None,
        le=MAX_LENGTH,
        description="The most tokens to generate for each answer. The default is 4096 on a GPU "
        "and 256 on a CPU.",
    )
    max_length_increase: Share | None = Field(
        default=None,
        description="Fail if answers are longer than the original's by more than this share, "
        "such as 10%.",
    )
    ignore_estimates: bool = Field(
        default=False, description="Start even if memory or disk is estimated to be too small."
    )
    trust_remote_code: bool = Field(
        default=False, description="Allow the Python code in the model's repository to run."
    )
    promote: bool = Field(
        default=False,
        description="Publish the result even if there were too few items to decide a limit, or "
        "if the watch list has the model with other options. A failed check still "
        "blocks publishing.",
    )
    trial: bool = Field(
        default=False,
        description="Build and check the checkpoint, but leave the published release as it is.",
    )
    output: str | None = Field(
        default=None,
        description="Also copy the release to a folder, hf://org/name or s3://bucket/prefix. "
        "{model} and {format} are filled in.",
    )
    public: bool = Field(default=False, description="Make the hf:// repository of --output public.")

    @field_validator("calibration", "exclude", "engine_arg", "adapter", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        # A path or a glob may contain a comma, so these options are never split on commas.
        items = [value] if isinstance(value, str | Path) else value
        return list(map(cls._path_as_text, items)) if isinstance(items, list | tuple) else items

    @field_validator("layer", mode="before")
    @classmethod
    def _pins_as_texts(cls, value: Any) -> Any:
        """Turn mappings such as `{experts: nvfp4}`, alone or in a list, into `WHICH=FORMAT`."""
        texts = []
        for item in value if isinstance(value, list | tuple) else [value]:
            is_mapping = isinstance(item, Mapping)
            texts += [f"{key}={item[key]}" for key in item] if is_mapping else [item]
        return texts

    @field_validator("layer")
    @classmethod
    def _normalize_pins(cls, texts: list[str]) -> list[str]:
        with _as_validation_error():
            return [str(parse_pin(text)) for text in texts]

    @field_validator("adapter")
    @classmethod
    def _absolute_folders(cls, folders: list[str]) -> list[str]:
        return [*dict.fromkeys(os.path.normpath(Path(x).expanduser().absolute()) for x in folders)]

    @field_validator("engine_arg")
    @classmethod
    def _known_engine_args(cls, texts: list[str]) -> list[str]:
        # A refusal is raised as it is, because pydantic would quote a key in its own error.
        for text in texts:
            parse_engine_arg(text)
        return texts

    @field_validator("task", mode="before")
    @classmethod
    def _task_names(cls, value: Any) -> list[str]:
        """Split task names on commas, keeping their case, which matters to lm-eval."""
        texts = value if isinstance(value, list | tuple) else [value]
        names = (name.strip() for text in texts for name in str(text).split(","))
        return [*dict.fromkeys(filter(None, names))]

    @field_validator("min_recovery")
    @classmethod
    def _reject_likely_typo(cls, minimum: float | None) -> float | None:
        """Reject a limit such as 0.99%, a likely typo for 0.99 that any checkpoint would pass."""
        if minimum and minimum <= 0.01:
            raise ValueError(f"should be over 1%, such as {10_000 * minimum:g}%")
        return minimum

    @field_validator("output")
    @classmethod
    def _known_output(cls, text: str | None) -> str | None:
        with _as_validation_error():
            return text if text is None else parse_output(text)

    @field_validator("evaluation", "like", "task_path", "output", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        # Make the path absolute, so that a file named `self` isn't taken for that keyword.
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
        with _as_validation_error():
            return ",".join(parse_devices(device))

    @field_validator("rotate")
    @classmethod
    def _power_of_two(cls, size: int | None) -> int | None:
        if size is not None and (size < 2 or size.bit_count() != 1):
            raise ValueError("should be a power of two, such as 32 or 128")
        return size

    @model_validator(mode="after")
    def _reject_conflicts(self) -> Self:
        if self.max_kl and (self.bits or self.active_bits):
            size = "--bits" if self.bits else "--active-bits"
            raise ValueError(f"{size} and --max-kl each choose the plan, so only one can be given")
        if self.trial and self.promote:
            raise ValueError(
                "--trial moves no pointer and --promote does, so only one can be given"
            )
        return self

    @property
    def deployment(self) -> Deployment:
        return Deployment(**{name: getattr(self, name) for name in DEPLOYMENT})

    @property
    def original_gpus(self) -> int:
        return self.original_tp or self.tp

    @property
    def measures_answers(self) -> bool:
        return any([self.answers, self.answer_tokens, self.max_length_increase is not None])

    @property
    def has_tasks_or_answers(self) -> bool:
        return bool(self.task) or self.measures_answers

    @property
    def has_budget(self) -> bool:
        return any(getattr(self, name) is not None for name in BUDGETS)

    @property
    def pins(self) -> list[Pin]:
        return [parse_pin(text) for text in self.layer]

    def calibrated_formats(self, format: str) -> set[str]:
        """Return the decoder's formats if a request stored without `fold` used calibration data.

        The result is empty for a data-free request. Among the formats that `rtn` smoothed, only
        `w4a8` could be data-free. It needed data for a search, a quantized KV cache, or an input
        scale, which TensorRT-LLM's layout always stores.
        """
        formats = {format, *(pin.format for pin in self.pins)} - {SOURCE}
        used_data = (
            self.method != "rtn"
            or self.has_budget
            or self.kv_cache
            or any(name == "int4_awq" or FORMATS[name].has_input_scale for name in formats)
            or any(engine.startswith("trtllm") for engine in self.engine)
        )
        in_decoder = {format, *(pin.format for pin in self.pins if pin.which != HEAD)} - {SOURCE}
        return in_decoder if used_data else set()


class Request(Options):
    """The frozen request for one model and format, with `samples`, `length` and `fold` resolved."""

    model: str
    revision: str
    format: str
    # Why the default engine can't serve the checkpoint, if another was chosen automatically.
    engine_reason: str | None = None
    # The values that were given for the options that --like has since filled in.
    given: dict[str, Any] = {}
    # Where the checkpoint that --like names uses something that no option gives.
    like_notes: list[str] = []
    # Why the model doesn't write its own calibration data, if other data was chosen automatically.
    calibration_reason: str | None = None
    fold: bool = False

    @property
    def chosen(self) -> set[str]:
        """The options that weren't given, and whose usual default doesn't suit the model."""
        return {name for name in ("engine", "calibration") if getattr(self, f"{name}_reason")}

    @model_validator(mode="before")
    @classmethod
    def _settle_fold(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"fold": settled_fold(fields.get("fold"), fields.get("format", ""))}

    @classmethod
    def from_stored(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**with_stored_fold(fields))

    @property
    def as_given(self) -> Self:
        """The request before --like was read, which is what compares with a watch list's entry."""
        return self.model_copy(update=self.given)

    @property
    def spelled_out(self) -> str:
        """The options that choose the formats, as they would be typed without --like."""
        words = ["--format", self.format, *(word for x in self.layer for word in ("--layer", x))]
        return shlex.join(words + (["--kv-cache", self.kv_cache] if self.kv_cache else []))


def with_stored_fold(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in `fold` for an older stored request, in which the method decided whether to fold."""
    options = Options.model_construct(**fields)
    fold = formerly_folded(options.method, options.calibrated_formats(fields["format"]))
    return {"fold": fold, **fields}


def parse_options(values: Mapping[str, Any]) -> Options:
    """Validate a user's options, raising a refusal that names the first mistake."""
    for name, value in values.items():
        # An unset shell variable gives an empty value, which must not silently remove a limit.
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
    """Return the distinct format names in values such as `["NVFP4,int4-awq"]` or `["all"]`."""
    names = split_commas(values)
    if not names:
        raise Refusal("No format was given.", f"Choose from {', '.join(FORMATS)}, or all.")
    groups = (ALL if name == "all" else [parse_format(name)] for name in names)
    return list(dict.fromkeys(name for group in groups for name in group))


def flag(option: str) -> str:
    """Return an option's command-line flag, such as `--max-kl` for `max_kl`."""
    return "--" + option.replace("_", "-")


def flag_for(option: str, value: Any) -> str:
    """Return the flag that gives an option this value, which is `--no-fold` for a false `fold`."""
    return flag(f"no_{option}" if value is False else option)


def split_commas(values: Sequence[Any]) -> list[str]:
    """Return the distinct lower-case items of values such as `["a,B", "c"]`, in order."""
    items = (item.strip().lower() for value in values for item in str(value).split(","))
    return list(dict.fromkeys(item for item in items if item))


@contextmanager
def _as_validation_error() -> Iterator[None]:
    """Turn a refusal into a validation error, which pydantic collects with the others."""
    try:
        yield
    except Refusal as refusal:
        raise PydanticCustomError("explained", "{cause} {fix}", vars(refusal)) from None


def _clean_source(source: str) -> str:
    source = source.strip()
    if not source:
        raise ValueError("should name a source")
    if re.match(r"\w+://[^/]*:.*@", source):
        # Raise a refusal, because pydantic would quote the password in a ValueError's message. The
        # URL is rejected because options are stored in the run history.
        raise Refusal("A source's URL holds a password.", "Put credentials in the environment.")
    if source.lower() == "self":
        return "self"
    return str(Path(source).expanduser()) if source.startswith("~/") else source
