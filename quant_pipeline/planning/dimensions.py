"""What a model's skeleton says of its size, and of the weights that quantization would miss."""

import re
from collections import Counter, defaultdict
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

# Shares of the decoder's weights. Convolution kernels and the like are well below the first.
NOTABLE_SHARE = 0.02
MOST_UNREACHABLE = 0.25


def describe_layers(
    inventory: Inventory, spec: QuantSpec, left: dict[str, str]
) -> list[dict[str, Any]]:
    """One row for each kind of linear and its fate.

    `left` is None for those to be quantized, and `pinned` for those that take the recipe's format.
    """
    pinned, linears = dict(spec.pinned), [*inventory.linears.values()]
    if spec.head:
        pinned[inventory.head.name] = spec.head
        linears.append(inventory.head)
    layers = defaultdict(list)
    for one in linears:
        fate = left.get(one.name), pinned.get(one.name)
        layers[one.role, one.rows, one.columns, *fate].append(one.layer)
    return [
        {
            "name": role,
            "shape": [rows, columns],
            "count": len(own),
            "layers": sorted({*own}),
            "left": reason,
            "pinned": format,
        }
        for (role, rows, columns, reason, format), own in layers.items()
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
    if spec.head and head.source == head.weight:  # A tied head gains a copy, and loses nothing.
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
        counted=sum(one.rows * one.columns for one in inventory.linears.values() if not one.kept),
        quantized=sum(one.rows * one.columns for one in chosen),
        largest_hessians=max(hessians.values()),
        largest_solve=max((one.rows + one.columns) * one.columns for one in solved),
        quantized_bits=sum(matrix_bits(inventory, spec, one, plan[one.name]) for one in chosen),
        head_bytes=head_bytes,
    )


def unreachable_weights(skeleton: Any, inventory: Inventory) -> list[Finding]:
    """Matrices in the decoder that are no linear layer's would stay as they are, unnoticed."""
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
    if share > MOST_UNREACHABLE and is_converted:
        raise Refusal(cause, f"Codes for {largest} would not be read back. Choose another model.")
    if share > MOST_UNREACHABLE:
        raise Refusal(
            cause,
            "Engines read quantized weights into linear layers only. If it names one, "
            "the files lack its weight: make config.json describe them.",
        )
    return [rules.LAYERS_QUANTIZED.warning(largest, cause, "They stay in the source dtype.")]


def _count(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
