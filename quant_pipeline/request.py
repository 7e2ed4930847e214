"""The options of a run: one definition for the command line, run config and the watch list."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class Options(BaseModel):
    """How to quantize, whatever the model and format."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    engine: list[str] = Field(["transformers"], description="Engines to serve on: NAME[@VERSION].")
    calibration: list[str] = Field(["self"], description="Sources of calibration text.")
    column: str | None = Field(None, description="The column that holds the text.")
    samples: int | None = Field(None, description="Calibration sequences.")
    length: int | None = Field(None, description="Tokens in each sequence.")
    evaluation: str | None = Field(None, description="Fixed text to score on.")
    method: Literal["rtn", "gptq", "best"] = Field("best", description="How weights are rounded.")
    bits: float | None = Field(None, description="A budget, in mean bits a weight.")
    max_kl: float | None = Field(None, description="Find the smallest plan within this KL.")
    scorer: Literal["streamed", "auto_quantize"] = Field("streamed", description="Sensitivities.")
    kv_cache: Literal["fp8"] | None = Field(None, description="Calibrate cache scales.")
    rotate: int | None = Field(None, description="Size of an online block Hadamard rotation.")
    tp: int = Field(1, description="Tensor-parallel size to be valid for.")
    gpu: str | None = Field(None, description="Target GPU: a name or a compute capability.")
    exclude: list[str] = Field([], description="Globs of layers to leave alone.")
    device: str = Field("auto", description="auto, cpu or cuda:N.")
    require_ran: bool = Field(False, description="Fail unless every engine really ran.")
    concurrency: list[int] = Field([1, 4, 16], description="Concurrent requests in a load test.")
    max_first_token_ms: float | None = Field(None, description="Limit on p99 time to first token.")
    max_token_ms: float | None = Field(None, description="Limit on p99 time per token.")
    min_tokens_per_second: float | None = Field(None, description="Limit on peak throughput.")
    compare_original: bool = Field(False, description="Load-test the original model too.")
    trust_remote_code: bool = Field(False, description="Let the model's own code run.")
    promote: bool = Field(False, description="Move a watched model's published pointer.")


class Request(Options):
    """One partition's frozen request. `samples` and `length` are filled in by then."""

    model: str
    revision: str
    format: str
