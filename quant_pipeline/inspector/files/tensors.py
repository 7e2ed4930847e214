"""Check that each module has exactly the tensors that its scheme implies."""

from collections.abc import Iterator

from quant_pipeline.checkpoint.files import TensorInfo
from quant_pipeline.checkpoint.names import experts_name
from quant_pipeline.inspector.layouts.declaration import Expected
from quant_pipeline.inspector.stored import StoredCheckpoint, StoredLinear
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding

RULE = rules.TENSORS_MATCH_SCHEME
# Any linear layer may have these. The last four belong to the KV cache: see `check_kv_cache`.
_ALWAYS_ALLOWED = ("bias", "k_scale", "v_scale", "k_bias", "v_bias")
_OF_A_QUANTIZED_LINEAR = ("input_scale", "input_global_scale", "weight_global_scale")
_OF_AN_OBSERVER = ("observer", "quantizer", "amax", "min_vals", "max_vals", "act_max")


def check_tensors(checkpoint: StoredCheckpoint) -> Iterator[Finding]:
    for subject, message in checkpoint.declared.contradictions.items():
        yield RULE.error(subject, message, "Correct the quantization config, in both its files.")
    unknown = {s.name: "config.json" for s in checkpoint.declared.schemes if not s.is_known}
    unknown |= {description: name for name, description in checkpoint.unreadable.items()}
    for description, subject in unknown.items():
        yield RULE.unchecked(subject, f"The checks can't read {description}.")
    for name, linear in checkpoint.linears.items():
        if name in checkpoint.known:
            yield from _check_quantized(checkpoint, linear)
        elif linear.codes is None and name not in checkpoint.unreadable:
            message = "This weight is missing, although its scales are present."
            yield rules.WEIGHTS_KEPT.error(f"{name}.weight", message)
        elif not linear.is_quantized:
            for leaf in sorted(linear.tensors.keys() & _OF_A_QUANTIZED_LINEAR):
                yield RULE.warning(f"{name}.{leaf}", "This scale belongs to an unquantized layer.")
    for name in checkpoint.headers:
        in_a_linear = name.rpartition(".")[0] in checkpoint.linears
        if not in_a_linear and any(part.endswith(_OF_AN_OBSERVER) for part in name.split(".")):
            yield _stray(name)


def _check_quantized(checkpoint: StoredCheckpoint, linear: StoredLinear) -> Iterator[Finding]:
    expected = checkpoint.expected(linear.name)
    label = checkpoint.known[linear.name][1].name
    for leaf, expectation in expected.items():
        subject, found = f"{linear.name}.{leaf}", linear.tensors.get(leaf)
        if found is not None and not fits(found, expectation):
            yield RULE.error(
                subject,
                f"This tensor is {found.dtype} {found.shape}, but {label} implies "
                f"{' or '.join(expectation.dtypes)} {expectation.shapes[0]}.",
            )
        elif found is None and expectation.required:
            # Some tools omit an expert's input scale if no calibration token was routed to it.
            unrouted = experts_name(linear.name) and leaf.startswith("input")
            rule = rules.EXPERT_COVERAGE if unrouted else RULE
            yield rule.error(subject, f"This tensor is missing, and {label} needs it.")
    for leaf in sorted(linear.tensors.keys() - expected.keys() - {*_ALWAYS_ALLOWED}):
        yield _stray(f"{linear.name}.{leaf}")


def fits(found: TensorInfo, expectation: Expected) -> bool:
    return found.dtype in expectation.dtypes and found.shape in expectation.shapes


def is_well_formed(checkpoint: StoredCheckpoint, name: str) -> bool:
    """Return whether a layer in a known scheme has every tensor needed to dequantize it."""
    tensors = checkpoint.linears[name].tensors
    return all(
        fits(tensors[leaf], expectation) if leaf in tensors else not expectation.required
        for leaf, expectation in checkpoint.expected(name).items()
    )


def _stray(name: str) -> Finding:
    return RULE.error(
        name,
        "This tensor is not part of the layer's quantization scheme.",
        "Remove it from the files.",
    )
