"""Whether a model's dimensions divide among tensor-parallel ranks."""

from quant_pipeline.checkpoint.config import Config, text_config
from quant_pipeline.checkpoint.names import COLUMN_PARALLEL, ROW_PARALLEL, experts_name

# Read in TensorRT-LLM 00bbf71e, modules/linear.py, and 2974b047, qwen3_next_weight_mapper.py.
_HEAD_COUNTS = ("num_attention_heads", "linear_num_key_heads", "linear_num_value_heads")
_NOT_LAST = ("q_proj", "k_proj", "gate_proj")


def shard_obstacle(linear: str, rows: int, columns: int, group: int | None, tp: int) -> str | None:
    """Why a linear, with `group` inputs to a scale, does not divide among `tp` ranks."""
    leaf = linear.rpartition(".")[2]
    ranks = tp if leaf in ROW_PARALLEL else 1
    if columns % (ranks * (group or 1)):
        share = f" over {ranks} ranks" if ranks > 1 else ""
        whole = f"groups of {group}" if group else "parts"
        return f"its {columns} inputs{share} do not make whole {whole}"
    if leaf in COLUMN_PARALLEL and rows % tp:
        return f"its {rows} outputs do not divide among {tp} ranks"
    return None


def block_obstacle(
    config: Config, linear: str, rows: int, block: int | None, tp: int
) -> str | None:
    """Why a linear's outputs, with `block` of them to a scale, do not divide among `tp` ranks.

    Read in vLLM 0.35.0, `validate_fp8_block_shape`.
    """
    leaf = linear.rpartition(".")[2]
    tp = _ranks(config, leaf, tp)
    if leaf in COLUMN_PARALLEL and tp > 1 and rows % (tp * (block or 1)):
        return f"its {rows} outputs over {tp} ranks do not make whole blocks of {block}"
    # This one is fused in the files already, with its queries and keys first.
    text = text_config(config)
    keys = (text.get("linear_num_key_heads") or 0) * (text.get("linear_key_head_dim") or 0)
    if leaf == "in_proj_qkv" and block and keys % (tp * block):
        return f"its {keys // tp} key outputs on a rank do not make whole blocks of {block}"
    # Only a fused matrix's last member may end in a partial block.
    if leaf in _NOT_LAST and not experts_name(linear) and rows % (block or 1):
        return f"its {rows} outputs do not make whole blocks of {block}, and others follow them"
    return None


def width_obstacle(
    config: Config, linear: str, rows: int, columns: int, multiple: int, tp: int
) -> str | None:
    """Why a kernel that works in tiles of `multiple` can't take a rank's part of a linear."""
    leaf = linear.rpartition(".")[2]
    tp = _ranks(config, leaf, tp)
    shape = (
        rows // (tp if leaf in COLUMN_PARALLEL else 1),
        columns // (tp if leaf in ROW_PARALLEL else 1),
    )
    if not any(size % multiple for size in shape):
        return None
    each = " on each rank" if tp > 1 else ""
    return f"it is {shape[0]} x {shape[1]}{each}, and the kernel takes only multiples of {multiple}"


def _ranks(config: Config, leaf: str, tp: int) -> int:
    """Ranks beyond the key and value heads get copies."""
    heads = text_config(config).get("num_key_value_heads") if leaf in ("k_proj", "v_proj") else None
    return min(tp, heads or tp)


def head_obstacles(config: Config, tp: int) -> dict[str, str]:
    """The config's head counts that do not divide among `tp` ranks, each with the reason."""
    text = text_config(config)
    uneven = [key for key in _HEAD_COUNTS if (text.get(key) or 0) % tp]
    # Fewer key-value heads than ranks are copied, which works if each is copied equally often.
    shared = text.get("num_key_value_heads") or tp
    if shared % tp and tp % shared:
        uneven.append("num_key_value_heads")
    return {key: f"{text[key]} heads do not divide among {tp} ranks" for key in uneven}
