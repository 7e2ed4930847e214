"""The rules. Their ids are stable, every finding has one, and docs/checks.md lists them all."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from quant_pipeline.findings import Finding, Severity

RULES: dict[str, "Rule"] = {}


@dataclass(frozen=True)
class Rule:
    id: str
    invariant: str
    # What applies the rule: an option of `check`, or a stage of `run`.
    applied_by: str
    # For findings that bring no fix of their own.
    fix: str = ""
    # For a known kind of fault in checkpoints: what it is, and where it was reported.
    fault: str = ""
    reports: str = ""

    def __post_init__(self) -> None:
        RULES[self.id] = self

    def error(self, subject: str, message: str, fix: str | None = None) -> Finding:
        return self.finding("error", subject, message, fix)

    def warning(self, subject: str, message: str, fix: str | None = None) -> Finding:
        return self.finding("warning", subject, message, fix)

    def unchecked(self, subject: str, message: str, fix: str = "") -> Finding:
        return self.finding("unchecked", subject, message, fix)

    def info(self, subject: str, message: str, fix: str = "") -> Finding:
        return self.finding("info", subject, message, fix)

    def finding(
        self, severity: Severity, subject: str, message: str, fix: str | None = None
    ) -> Finding:
        return Finding(self.id, severity, subject, message, self.fix if fix is None else fix)


def summarized(findings: Iterable[Finding], shown: int = 3) -> list[Finding]:
    """Keep the first few of each sort: one fault in 10,000 experts is still one fault."""
    sorts: dict[tuple[str, str, str], list[Finding]] = {}
    for finding in dict.fromkeys(findings):
        sorts.setdefault((finding.rule, finding.severity, finding.fix), []).append(finding)
    kept: list[Finding] = []
    for alike in sorts.values():
        kept += alike[:shown]
        if len(alike) > shown:
            more = f"{kept[-1].message} ({len(alike) - shown} more like this.)"
            kept[-1] = replace(kept[-1], message=more)
    return kept


ENGINE_FORMAT = Rule(
    "engine-format",
    "The format, layout, engine version and GPU form a supported combination.",
    "`check --engine`",
    "Export a format that this engine reads, or serve it on another engine.",
    "The engine cannot read the format",
    "vllm#45333, TensorRT-LLM#6988",
)
ENGINE_ARCHITECTURE = Rule(
    "engine-architecture",
    "Tensor names and shapes survive that engine version's mapping for the model.",
    "`check --engine`",
    "Quantize again with `quant-pipeline run --engine`, naming this engine and its version.",
    "The engine reads the format, but not for this architecture",
    "TensorRT-LLM#14561, TensorRT-LLM#16867",
)
SHARD_GROUPS = Rule(
    "shard-groups",
    "At the parallel size, each rank holds whole heads and whole groups of inputs.",
    "`check --tp`",
    "Use a smaller parallel size, or quantize again with --tp so that the group fits.",
    "Groups straddle shards",
    "vllm#49949, llm-compressor#57",
)
CALIBRATION_PATH = Rule(
    "calibration-path",
    "A small twin of the model passes through the real chain. Each layer gets its own mask and "
    "positions, and the scored model returns a finite loss.",
    "the rehearsal and the search",
    "Leave the failing layers alone with --exclude, or report the architecture.",
    "Calibration breaks on a new architecture",
    "Model-Optimizer#957, FP-Quant#20",
)
RESOURCES = Rule(
    "resources",
    "Memory and disk are estimated first, and calibration is stored before export.",
    "the rehearsal",
    "Free memory or disk, or calibrate on fewer or shorter samples.",
    "Memory or disk runs out, or export fails, after hours of work",
    "llm-compressor#1858, Model-Optimizer#795",
)
LAYERS_QUANTIZED = Rule(
    "layers-quantized",
    "Every planned weight is quantized in its planned format.",
    "`check`",
    "Quantize these weights, or list them as excluded if that is meant.",
    "Layers are silently left unquantized",
    "Model-Optimizer#1173, Model-Optimizer#2011",
)
EXPERT_COVERAGE = Rule(
    "expert-coverage",
    "Each expert has all of its scales, and those that rest on too few tokens are reported.",
    "`check`",
    "Calibrate on more, and more varied, text.",
    "Some experts see no calibration tokens",
    "vllm#45212, Model-Optimizer#1411",
)
SCALES_FINITE = Rule(
    "scales-finite",
    "Scales are finite and positive as stored. Only a block of zeros may have a zero scale, and "
    "no E8M0 byte is 255.",
    "`check`",
    "Quantize again, and look for overflow or an unused layer during calibration.",
    "Scales are zero, NaN or infinite",
    "compressed-tensors#832, llm-compressor#1928",
)
FUSED_AGREE = Rule(
    "fused-agree",
    "Linears that an engine fuses share a scheme and, in nvfp4, their global scales.",
    "`check`",
    "Quantize the members together, with one scheme and one global scale.",
    "Fused projections disagree",
    "auto-round#2380, llm-compressor#1869",
)
FUNCTION_KEPT = Rule(
    "function-kept",
    "A fold compensates every reader, and each layer computes from the files what it should.",
    "`check --source`, `check --deep`",
    "Quantize again with a fold that honours the norm's gain and every layer that reads it.",
    "Folding a smoothing scale changes the function",
    "llm-compressor#2102, Model-Optimizer#793",
)
PACKED_VALUES = Rule(
    "packed-values",
    "Each weight decodes to the codes that were measured or, in another tool's checkpoint, to "
    "the source's values within the format's error, allowing for folds.",
    "`check --source`",
    "Export again, and check the order of nibbles and whether scales multiply or divide.",
    "Packed values are wrong",
    "Model-Optimizer#2160",
)
EXCLUSIONS_MATCH = Rule(
    "exclusions-match",
    "By the engine's own matching, a module counts as quantized exactly when it is stored so.",
    "`check`",
    "List each unquantized linear by its full name, and nothing that also matches another.",
    "The exclusion list and the tensors disagree",
    "vllm#40252, vllm#45102, sglang#35797",
)
TENSOR_NAMES = Rule(
    "tensor-names",
    "Exported names map one to one to the source's, and fit the declared architecture.",
    "`check`, `check --source`",
    "Save the tensors under the source's names.",
    "Tensor names drift on saving",
    "llm-compressor#2568, llm-compressor#2641",
)
WEIGHTS_KEPT = Rule(
    "weights-kept",
    "Every tensor in the source's files is exported, vision and multi-token prediction included.",
    "`check`, `check --source`",
    "Copy the missing tensors from the source's files.",
    "Weights are dropped",
    "Model-Optimizer#750",
)
TENSORS_MATCH_SCHEME = Rule(
    "tensors-match-scheme",
    "Each module has exactly the tensors, types and shapes that its scheme implies. ModelOpt's "
    "two configs agree.",
    "`check`",
    "Export again, or correct the quantization config to describe the files.",
    "Stray tensors, or a config that misdescribes them",
    "auto-round#2089, auto-round#1629, vllm#54126",
)
TOKENIZER_KEPT = Rule(
    "tokenizer-kept",
    "They are the source's, or give the same token ids for a probe conversation.",
    "`check`, `check --source`",
    "Copy the source's tokenizer, template and processor files unchanged.",
    "Tokenizer, template or processor files are lost or altered",
    "llm-compressor#1305, llm-compressor#1418",
)
CONFIG_KEPT = Rule(
    "config-kept",
    "Only quantization keys differ from the source's config.",
    "`check`, `check --source`",
    "Start from the source's config.json, and add only quantization_config.",
    "The model config drifts",
    "auto-round#1984, Model-Optimizer#1693",
)
FIRST_FORWARD = Rule(
    "first-forward",
    "A fresh process generates tokens with default options, and with the documented dtype.",
    "`check`, the load test",
    "Load it as bfloat16, and declare that dtype in config.json.",
    "It loads, then fails on the first forward pass",
    "auto-round#1657",
)
SCALES_CONSUMED = Rule(
    "scales-consumed",
    "The loader consumes every tensor, and falls back on no default scale.",
    "`check --engine`, the load test",
    "Export in the layout that this engine reads, with the names that it expects.",
    "Scales are present but ignored",
    "vllm#54623, vllm#25047",
)
ANSWERS_AGREE = Rule(
    "answers-agree",
    "Log probabilities stay near the reference's, and the output is not one repeated token.",
    "`check --deep`, the load test",
    "Run `quant-pipeline check --deep --source` to find the first layer that goes wrong.",
    "It serves, but answers badly",
    "vllm#36094",
)


# The rules of a run, as against those of a checkpoint.
REQUEST = Rule("request", "The request can work as given.", "every stage")
UNEXPECTED_ERROR = Rule("unexpected-error", "No step raises an error.", "every stage")
ENOUGH_TOKENS = Rule(
    "enough-real-tokens", "The text fills every sequence asked for.", "the data set"
)
HELD_OUT_OVERLAP = Rule("held-out-overlap", "No held-out text is fitted to.", "the data set")
BIT_BUDGET = Rule("bit-budget", "The plan is within `--bits`.", "the search")
QUALITY_BUDGET = Rule("quality-budget", "Some plan is within `--max-kl`.", "the search")
QUALITY_LIMIT = Rule("quality-limit", "KL on held-out text is within its limit.", "the load test")
BEATS_NEAREST = Rule("beats-nearest", "KL is not far above nearest rounding's.", "the load test")
LOAD_ERRORS = Rule("load-errors", "Every request under load succeeds.", "the load test")
LOAD_LIMIT = Rule("load-limit", "Latency and throughput meet their limits.", "the load test")
LOAD_NOT_TESTED = Rule("load-not-tested", "A server gave load figures.", "the load test")
ENGINE_RAN = Rule("engine-ran", "With `--require-ran`, every engine ran.", "the load test")
ENGINE_NOT_RUN = Rule("engine-not-run", "A `contract` verdict is pointed out.", "the summary")
TRIAL = Rule("trial", "Only the watched recipe moves a watched model's pointer.", "publishing")
GATE_ENGINE_RAN = Rule("gate-engine-ran", "A watched model's engines all ran.", "publishing")
GATE_REGRESSION = Rule("gate-regression", "It is not much worse than before.", "publishing")
GATE_COMMAND = Rule("gate-command", "The watch list's command succeeds.", "publishing")
