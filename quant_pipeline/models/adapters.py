"""Find the linear layers that a LoRA adapter was trained on."""

from quant_pipeline.checkpoint.adapter import Adapter
from quant_pipeline.checkpoint.names import is_outside_decoder
from quant_pipeline.errors import Refusal
from quant_pipeline.models.inventory import Inventory, Linear


def adapted_linears(adapter: Adapter, inventory: Inventory) -> dict[str, Linear]:
    """Map the adapter's modules to the decoder's linear layers, or refuse it if it doesn't fit.

    The modules of a vision or audio encoder are left out, as quantization doesn't change those.
    """
    linears = inventory.linears.values()
    by_name = {linear.module: linear for linear in linears} | inventory.linears
    found = {}
    for module, pair in adapter.factors.items():
        if is_outside_decoder(module):
            continue
        if not (linear := by_name.get(module)):
            raise Refusal(
                f"{adapter.folder} adapts {module}, which is not a linear layer of the decoder.",
                f"Give an adapter of this model's class, whose layers have names like "
                f"{min(by_name)}. Merge one that adapts the embeddings or the output head.",
            )
        (rank, columns), (rows, inner) = (adapter.headers[pair[part]].shape for part in "AB")
        if (rows, inner, columns) != (linear.rows, rank, linear.columns):
            raise Refusal(
                f"{adapter.folder} adapts {module} as {rows} x {columns}, and in this model it is "
                f"{linear.rows} x {linear.columns}.",
                "Give an adapter that was trained on this model.",
            )
        found[module] = linear
    if not found:
        raise Refusal(f"{adapter.folder} adapts none of the decoder's layers.", "Leave it out.")
    return found
