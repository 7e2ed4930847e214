"""The rules: one for each known kind of fault. Their ids are stable, and every finding has one."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from quant_pipeline.findings import Finding, Severity

RULES: dict[str, "Rule"] = {}


@dataclass(frozen=True)
class Rule:
    id: str
    fault: str
    invariant: str
    fix: str
    # What applies the rule: an option of `check`, or a stage of `run`.
    applied_by: str
    reports: str

    def __post_init__(self) -> None:
        RULES[self.id] = self

    def error(self, subject: str, message: str, fix: str | None = None) -> Finding:
        return self.finding("error", subject, message, fix)

    def warning(self, subject: str, message: str, fix: str | None = None) -> Finding:
        return self.finding("warning", subject, message, fix)

    def unchecked(self, subject: str, message: str, fix: str = "") -> Finding:
        return self.finding("unchecked", subject, message, fix)

    def info(self, subject: str, message: str) -> Finding:
        return self.finding("info", subject, message, "")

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
    "The engine cannot read the format",
    "The format, layout, engine version and GPU form a supported combination.",
    "Export a format that this engine reads, or serve it on another engine.",
    "`check --engine`",
    "vllm#45333, TensorRT-LLM#6988",
)
ENGINE_ARCHITECTURE = Rule(
    "engine-architecture",
    "The engine reads the format, but not for this architecture",
    "Tensor names and shapes survive that engine version's mapping for the model.",
    "Quantize again with `quant-pipeline run --engine`, naming this engine and its version.",
    "`check --engine`",
    "TensorRT-LLM#14561, TensorRT-LLM#16867",
)
SHARD_GROUPS = Rule(
    "shard-groups",
    "Groups straddle shards",
    "At the parallel size, each rank holds whole heads and whole groups of inputs.",
    "Use a smaller parallel size, or quantize again with --tp so that the group fits.",
    "`check --tp`",
    "vllm#49949, llm-compressor#57",
)
CALIBRATION_PATH = Rule(
    "calibration-path",
    "Calibration breaks on a new architecture",
    "A small twin of the model passes through the real chain. Each layer gets its own mask and "
    "positions, and the scored model returns a finite loss.",
    "Leave the failing layers alone with --exclude, or report the architecture.",
    "the rehearsal and the search",
    "Model-Optimizer#957, FP-Quant#20",
)
RESOURCES = Rule(
    "resources",
    "Memory or disk runs out, or export fails, after hours of work",
    "Memory and disk are estimated first, and calibration is stored before export.",
    "Free memory or disk, or calibrate on fewer or shorter samples.",
    "the rehearsal",
    "llm-compressor#1858, Model-Optimizer#795",
)
LAYERS_QUANTIZED = Rule(
    "layers-quantized",
    "Layers are silently left unquantized",
    "Every planned weight is quantized in its planned format.",
    "Quantize these weights, or list them as excluded if that is meant.",
    "`check`",
    "Model-Optimizer#1173, Model-Optimizer#2011",
)
EXPERT_COVERAGE = Rule(
    "expert-coverage",
    "Some experts see no calibration tokens",
    "Each expert has all of its scales, and those that rest on too few tokens are reported.",
    "Calibrate on more, and more varied, text.",
    "`check`",
    "vllm#45212, Model-Optimizer#1411",
)
SCALES_FINITE = Rule(
    "scales-finite",
    "Scales are zero, NaN or infinite",
    "Scales are finite and positive as stored. Only a block of zeros may have a zero scale, and "
    "no E8M0 byte is 255.",
    "Quantize again, and look for overflow or an unused layer during calibration.",
    "`check`",
    "compressed-tensors#832, llm-compressor#1928",
)
FUSED_AGREE = Rule(
    "fused-agree",
    "Fused projections disagree",
    "Linears that an engine fuses share a scheme and, in nvfp4, their global scales.",
    "Quantize the members together, with one scheme and one global scale.",
    "`check`",
    "auto-round#2380, llm-compressor#1869",
)
FUNCTION_KEPT = Rule(
    "function-kept",
    "Folding a smoothing scale changes the function",
    "A fold compensates every reader, and each layer computes from the files what it should.",
    "Quantize again with a fold that honours the norm's gain and every layer that reads it.",
    "`check --source`, `check --deep`",
    "llm-compressor#2102, Model-Optimizer#793",
)
PACKED_VALUES = Rule(
    "packed-values",
    "Packed values are wrong",
    "Each weight decodes to the codes that were measured or, in another tool's checkpoint, to "
    "the source's values within the format's error, allowing for folds.",
    "Export again, and check the order of nibbles and whether scales multiply or divide.",
    "`check --source`",
    "Model-Optimizer#2160",
)
EXCLUSIONS_MATCH = Rule(
    "exclusions-match",
    "The exclusion list and the tensors disagree",
    "By the engine's own matching, a module counts as quantized exactly when it is stored so.",
    "List each unquantized linear by its full name, and nothing that also matches another.",
    "`check`",
    "vllm#40252, vllm#45102, sglang#35797",
)
TENSOR_NAMES = Rule(
    "tensor-names",
    "Tensor names drift on saving",
    "Exported names map one to one to the source's, and fit the declared architecture.",
    "Save the tensors under the source's names.",
    "`check`, `check --source`",
    "llm-compressor#2568, llm-compressor#2641",
)
WEIGHTS_KEPT = Rule(
    "weights-kept",
    "Weights are dropped",
    "Every tensor in the source's files is exported, vision and multi-token prediction included.",
    "Copy the missing tensors from the source's files.",
    "`check`, `check --source`",
    "Model-Optimizer#750",
)
TENSORS_MATCH_SCHEME = Rule(
    "tensors-match-scheme",
    "Stray tensors, or a config that misdescribes them",
    "Each module has exactly the tensors, types and shapes that its scheme implies. ModelOpt's "
    "two configs agree.",
    "Export again, or correct the quantization config to describe the files.",
    "`check`",
    "auto-round#2089, auto-round#1629, vllm#54126",
)
TOKENIZER_KEPT = Rule(
    "tokenizer-kept",
    "Tokenizer, template or processor files are lost or altered",
    "They are the source's, or give the same token ids for a probe conversation.",
    "Copy the source's tokenizer, template and processor files unchanged.",
    "`check`, `check --source`",
    "llm-compressor#1305, llm-compressor#1418",
)
CONFIG_KEPT = Rule(
    "config-kept",
    "The model config drifts",
    "Only quantization keys differ from the source's config.",
    "Start from the source's config.json, and add only quantization_config.",
    "`check`, `check --source`",
    "auto-round#1984, Model-Optimizer#1693",
)
FIRST_FORWARD = Rule(
    "first-forward",
    "It loads, then fails on the first forward pass",
    "A fresh process generates tokens with default options, and with the documented dtype.",
    "Load it as bfloat16, and declare that dtype in config.json.",
    "`check`, the load test",
    "auto-round#1657",
)
SCALES_CONSUMED = Rule(
    "scales-consumed",
    "Scales are present but ignored",
    "The loader consumes every tensor, and falls back on no default scale.",
    "Export in the layout that this engine reads, with the names that it expects.",
    "`check --engine`, the load test",
    "vllm#54623, vllm#25047",
)
ANSWERS_AGREE = Rule(
    "answers-agree",
    "It serves, but answers badly",
    "Log probabilities stay near the reference's, and the output is not one repeated token.",
    "Run `quant-pipeline check --deep --source` to find the first layer that goes wrong.",
    "`check --deep`, the load test",
    "vllm#36094",
)
