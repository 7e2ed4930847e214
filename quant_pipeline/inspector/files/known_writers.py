"""Detect known bugs of particular quantization tools from the headers alone."""

from collections.abc import Iterator

from packaging.version import InvalidVersion, Version

from quant_pipeline.checkpoint.config import is_qwen3_5
from quant_pipeline.engines.contract import MODELOPT
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding

# The newest ModelOpt version in which the bug has been reproduced.
MODELOPT_FOLD_SEEN_IN = Version("0.49.0")


def check_awq_fold(checkpoint: StoredCheckpoint) -> Iterator[Finding]:
    """Report a Qwen3.5 checkpoint that ModelOpt's AWQ folding has corrupted.

    ModelOpt folds a scale `s` into the norm as `w * s`, although the norm multiplies by `1 + w`. It
    also doesn't compensate the unquantized layers that read the norm's output.
    """
    if checkpoint.declared.layout != MODELOPT or not is_qwen3_5(checkpoint.config):
        return
    version = _modelopt_version(checkpoint)
    for name, (linear, scheme) in checkpoint.known.items():
        parent, _, leaf = name.rpartition(".")
        folded = scheme.weights.awq and "pre_quant_scale" not in linear.tensors
        other = checkpoint.linears.get(f"{parent}.in_proj_a")
        if version and leaf == "in_proj_qkv" and folded and other and not other.is_quantized:
            yield rules.FUNCTION_KEPT.finding(
                "error" if version <= MODELOPT_FOLD_SEEN_IN else "warning",
                f"{parent.rpartition('.')[0]}.input_layernorm",
                f"ModelOpt {version} folded an AWQ scale into this norm. Versions up to "
                f"{MODELOPT_FOLD_SEEN_IN} ignore that its gain is 1 + weight, and don't compensate "
                "in_proj_a and in_proj_b, which read its output. The model is therefore wrong on "
                "every engine.",
                "Measure the damage with --source, and quantize again with `quant-pipeline run`.",
            )


def _modelopt_version(checkpoint: StoredCheckpoint) -> Version | None:
    producer = (checkpoint.modelopt_config or checkpoint.inline_config).get("producer")
    if not isinstance(producer, dict) or producer.get("name") != "modelopt":
        return None
    try:
        return Version(str(producer.get("version")))
    except InvalidVersion:
        return None
