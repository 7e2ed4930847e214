"""Measure a model's size from its skeleton, and find weights that quantization would miss."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from quant_pipeline.errors import Refusal
from quant_pipeline.models.inventory import Inventory
from quant_pipeline.models.skeleton import decoder_layers
from quant_pipeline.models.token_mixers import without_numbers
from quant_pipeline.planning.bits import matrix_bits
from quant_pipeline.schema import rules
from quant_pipeline.schema.dimensions import Dimensions
from quant_pipeline.schema.findings import Finding
from quant_pipeline.schema.spec import QuantSpec

# Shares of the decoder's weights outside linear layers that cause a warning, and a refusal.
# Convolution kernels and the like stay well below the first.
NOTABLE_SHARE = 0.02
MAX_UNREACHABLE_SHARE = 0.25


def describe_layers(
    inventory: Inventory, spec: QuantSpec, unquantized: dict[str, str], released: Mapping[str, str]
) -> list[dict[str, Any]]:
    """Return a row for each kind of linear layer and its treatment.

    A row's `left` is the reason why it stays unquantized, or None. Its `pinned` is the format that
    `--layer` gave it, or None for the spec's base format. A layer that stays as a pre-quantized
    source holds it has that format there, and the reason in `as_released`.
    """
    pinned, linears = dict(spec.pinned), [*inventory.linears.values()]
    if spec.head:
        pinned[inventory.head.name] = spec.head
        linears.append(inventory.head)
    layers = defaultdict(list)
    for linear in linears:
        fate = unquantized.get(linear.name), pinned.get(linear.name), released.get(linear.name)
        layers[linear.role, linear.rows, linear.columns, *fate].append(linear.layer)
    return [
        {
            "name": role,
            "shape": [rows, columns],
            "count": len(indices),
            "layers": sorted({*indices}),
            "left": reason,
            "pinned": format,
            **({"as_released": left_alone} if left_alone else {}),
        }
        for (role, rows, columns, reason, format, left_alone), indices in layers.items()
    ]


def measure(skeleton: Any, inventory: Inventory, spec: QuantSpec) -> Dimensions:
    _, layers = decoder_layers(skeleton)
    chosen = [inventory.linears[name] for name in spec.linears]
    # The members of a fused group read one input, and so have one Hessian.
    inputs = {linear.fused: linear for linear in chosen}.values()
    hessians: Counter[int] = Counter()
    for linear in inputs:
        hessians[linear.layer] += linear.columns**2
    head, plan = inventory.head, spec.plan()
    head_bytes = matrix_bits(inventory, spec, head, spec.head) // 8 if spec.head else 0
    # A tied head's codes are extra, but an untied head's replace its weights.
    if spec.head and head.source == head.weight:
        head_bytes -= head.rows * head.columns * inventory.dtype.itemsize
    solved = [*chosen, head] if spec.head else chosen
    return Dimensions(
        layers=len(layers),
        hidden=skeleton.get_input_embeddings().weight.shape[1],
        vocabulary=skeleton.get_input_embeddings().weight.shape[0],
        weight_bytes=inventory.dtype.itemsize,
        weights=_count(skeleton),
        decoder_weights=_count(layers),
        largest_layer=max(map(_count, layers)),
        counted=sum(
            linear.rows * linear.columns for linear in inventory.linears.values() if not linear.kept
        ),
        quantized=sum(linear.rows * linear.columns for linear in chosen),
        largest_hessians=max(hessians.values()),
        largest_solve=max((linear.rows + linear.columns) * linear.columns for linear in solved),
        quantized_bits=sum(
            matrix_bits(inventory, spec, linear, plan[linear.name]) for linear in chosen
        ),
        head_bytes=head_bytes,
    )


def unreachable_weights(skeleton: Any, inventory: Inventory) -> list[Finding]:
    """Warn or refuse if much of the decoder is outside linear layers, and so stays unquantized."""
    stack, layers = decoder_layers(skeleton)
    reached = {inventory.views[linear.weight].parameter for linear in inventory.linears.values()}
    missed: Counter[str] = Counter()
    for name, parameter in layers.named_parameters(prefix=stack):
        if parameter.ndim > 1 and name not in reached:
            missed[re.sub(r"\.\d+\.", ".*.", name)] += parameter.numel()
    share = missed.total() / _count(layers)
    if share < NOTABLE_SHARE:
        return []
    largest = missed.most_common(1)[0][0]
    cause = f"{share:.0%} of the decoder's weights, such as {largest}, are in no linear layer."
    converted = {name for conversion in inventory.conversions for name in conversion.parameters}
    if is_converted := largest in map(without_numbers, converted):
        cause = f"transformers rearranges {share:.0%} of the decoder's weights as it loads them."
    if share > MAX_UNREACHABLE_SHARE and is_converted:
        raise Refusal(cause, f"Codes for {largest} would not be read back. Choose another model.")
    if share > MAX_UNREACHABLE_SHARE:
        raise Refusal(
            cause,
            "Engines read quantized weights into linear layers only. If that is a linear layer, "
            "the files lack its weight, so make config.json match the files.",
        )
    return [rules.LAYERS_QUANTIZED.warning(largest, cause, "They stay in the source dtype.")]


def _count(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
