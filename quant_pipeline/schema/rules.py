"""The rules that findings belong to. Their ids are stable, and docs/checks.md explains each."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from quant_pipeline.schema.findings import Finding, Severity

RULES: dict[str, "Rule"] = {}


@dataclass(frozen=True)
class Rule:
    id: str
    # The default advice, for findings that give no fix of their own.
    fix: str = ""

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
    """Keep the first `shown` findings of each kind, and count the rest in the last message.

    One fault that repeats in 10,000 experts should read as one fault.
    """
    kinds: dict[tuple[str, str, str], list[Finding]] = {}
    for finding in dict.fromkeys(findings):
        kinds.setdefault((finding.rule, finding.severity, finding.fix), []).append(finding)
    kept: list[Finding] = []
    for similar in kinds.values():
        kept += similar[:shown]
        if len(similar) > shown:
            more = f"{kept[-1].message} ({len(similar) - shown} more like this.)"
            kept[-1] = replace(kept[-1], message=more)
    return kept


# Rules about a checkpoint: one for each known kind of fault.
ENGINE_FORMAT = Rule(
    "engine-format", "Export a format that this engine reads, or serve it on another engine."
)
ENGINE_ARCHITECTURE = Rule(
    "engine-architecture",
    "Quantize again with `quant-pipeline run --engine`, naming this engine and its version.",
)
SHARD_GROUPS = Rule(
    "shard-groups",
    "Use a smaller tensor-parallel size, or quantize again with --tp so that each shard holds "
    "whole groups.",
)
CALIBRATION_PATH = Rule(
    "calibration-path", "Report this architecture to quant-pipeline's maintainers."
)
RESOURCES = Rule("resources", "Free memory or disk, or repair the machine, and run again.")
LAYERS_QUANTIZED = Rule(
    "layers-quantized", "Quantize these weights, or list them as excluded if that is intended."
)
EXPERT_COVERAGE = Rule("expert-coverage", "Use more, and more varied, calibration data.")
SCALES_FINITE = Rule(
    "scales-finite", "Quantize again, and look for overflow or an unused layer during calibration."
)
FUSED_AGREE = Rule(
    "fused-agree", "Quantize the fused projections together, with one scheme and one global scale."
)
FUNCTION_KEPT = Rule(
    "function-kept",
    "Quantize again, folding each smoothing scale into the norm's gain and into every layer that "
    "reads the norm's output.",
)
PACKED_VALUES = Rule(
    "packed-values",
    "Export again, and check the order of nibbles and whether scales multiply or divide.",
)
EXCLUSIONS_MATCH = Rule(
    "exclusions-match",
    "List each unquantized linear layer by its full name, with no pattern that also matches a "
    "quantized one.",
)
TENSOR_NAMES = Rule(
    "tensor-names",
    "Save the tensors under the source's names, and drop any that the model never loads.",
)
WEIGHTS_KEPT = Rule("weights-kept", "Copy the missing tensors from the source's files.")
TENSORS_MATCH_SCHEME = Rule(
    "tensors-match-scheme",
    "Export again, or correct the quantization config to describe the files.",
)
TOKENIZER_KEPT = Rule(
    "tokenizer-kept", "Copy the source's tokenizer, template and processor files unchanged."
)
CONFIG_KEPT = Rule(
    "config-kept", "Start from the source's config.json, and add only quantization_config."
)
FIRST_FORWARD = Rule("first-forward", "Load it as bfloat16, and declare that dtype in config.json.")
SCALES_CONSUMED = Rule(
    "scales-consumed",
    "Export in the layout that this engine reads, with the names that it expects.",
)
ANSWERS_AGREE = Rule(
    "answers-agree",
    "Run `quant-pipeline check --deep --source` to find the first layer that goes wrong.",
)


# Rules about a run, rather than about a checkpoint.
REQUEST = Rule("request")
UNEXPECTED_ERROR = Rule("unexpected-error")
FAST_KERNELS = Rule("fast-kernels")
ENOUGH_TOKENS = Rule("enough-real-tokens")
HELD_OUT_OVERLAP = Rule("held-out-overlap")
BIT_BUDGET = Rule("bit-budget")
QUALITY_BUDGET = Rule("quality-budget")
QUALITY_LIMIT = Rule("quality-limit")
BEATS_NEAREST = Rule("beats-nearest")
LONG_CONTEXT = Rule("long-context")
TOOL_CALLS = Rule(
    "tool-calls", "Calibrate on chats with tool calls, or spend more bits with --bits or --layer."
)
MTP_LAYER = Rule("mtp-layer", "Export again, and report it if the fault remains.")
LOAD_ERRORS = Rule("load-errors")
LOAD_LIMIT = Rule("load-limit")
LOAD_NOT_TESTED = Rule("load-not-tested")
ENGINE_ARGUMENTS = Rule(
    "engine-arguments",
    "Correct or drop that --engine-arg. If it needs a GPU, run the load test on one.",
)
ADAPTER_WORKS = Rule(
    "adapter-works",
    "Use a higher-precision format, or merge the adapter into the original and quantize that.",
)
ENGINE_RAN = Rule("engine-ran")
ENGINE_DEVIATES = Rule(
    "engine-deviates",
    "Serve this model on another engine or version, and report the difference to this "
    "engine's maintainers.",
)
ENGINE_NOT_RUN = Rule("engine-not-run")
PLAN_CORRECTED = Rule("plan-corrected")
TASK_RECOVERY = Rule("task-recovery")
ANSWER_LENGTH = Rule("answer-length")
TOO_FEW_ITEMS = Rule("too-few-items")
TASK_CONTEXT = Rule("task-context", "Raise --context, if the model has a longer one.")
TASKS_RAN = Rule("tasks-ran")
RECIPE_DIFFERS = Rule("recipe-differs")
TRIAL = Rule("trial")
GATE_ENGINE_RAN = Rule("gate-engine-ran")
GATE_UNDECIDED = Rule("gate-undecided")
GATE_REGRESSION = Rule("gate-regression")
GATE_COMMAND = Rule("gate-command")
