"""Check that a model's dimensions can be sharded across tensor-parallel ranks."""

from quant_pipeline.checkpoint.config import Config, expert_count, text_config
from quant_pipeline.checkpoint.names import COLUMN_PARALLEL, ROW_PARALLEL, experts_name
from quant_pipeline.schema.deployment import Deployment

# These rules come from TensorRT-LLM 00bbf71e, modules/linear.py, and 2974b047,
# qwen3_next_weight_mapper.py.
_HEAD_COUNTS = ("num_attention_heads", "linear_num_key_heads", "linear_num_value_heads")
_NOT_LAST = ("q_proj", "k_proj", "gate_proj")


def ranks_sharing(linear: str, deployment: Deployment) -> int:
    """Return the number of ranks that a layer is cut among. Expert parallelism cuts no expert."""
    return 1 if deployment.ep and ".experts." in f"{linear}." else deployment.tp


def shard_obstacle(linear: str, rows: int, columns: int, group: int | None, tp: int) -> str | None:
    """Return why a layer with this group size can't be sharded across `tp` ranks, or None."""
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
    """Return why a layer whose scales each cover `block` rows can't be sharded, or None.

    This follows `validate_fp8_block_shape` in vLLM 0.35.0.
    """
    leaf = linear.rpartition(".")[2]
    tp = _ranks(config, leaf, tp)
    if leaf in COLUMN_PARALLEL and tp > 1 and rows % (tp * (block or 1)):
        return f"its {rows} outputs over {tp} ranks do not make whole blocks of {block}"
    # in_proj_qkv is already fused in the checkpoint, with its queries and keys first.
    text = text_config(config)
    keys = (text.get("linear_num_key_heads") or 0) * (text.get("linear_key_head_dim") or 0)
    if leaf == "in_proj_qkv" and block and keys % (tp * block):
        return f"its {keys // tp} key outputs on a rank do not make whole blocks of {block}"
    # Only a fused matrix's last member may end in a partial block.
    if leaf in _NOT_LAST and not experts_name(linear) and rows % (block or 1):
        return (
            f"its {rows} outputs do not make whole blocks of {block}, and it is not the last of "
            "its fused group"
        )
    return None


def width_obstacle(
    config: Config, linear: str, rows: int, columns: int, multiple: int, tp: int, of_inputs: int = 1
) -> str | None:
    """Return why one rank's shard doesn't fit a kernel with tiles of `multiple`, or None.

    The shard's inputs must also be a multiple of `of_inputs`.
    """
    leaf = linear.rpartition(".")[2]
    tp = _ranks(config, leaf, tp)
    shape = (
        rows // (tp if leaf in COLUMN_PARALLEL else 1),
        columns // (tp if leaf in ROW_PARALLEL else 1),
    )
    if not any(size % multiple for size in shape) and not shape[1] % of_inputs:
        return None
    per_rank = " on each rank" if tp > 1 else ""
    return (
        f"it is {shape[0]} x {shape[1]}{per_rank}, and the kernel supports only multiples of "
        f"{multiple}{f' x {of_inputs}' if of_inputs > multiple else ''}"
    )


def _ranks(config: Config, leaf: str, tp: int) -> int:
    """Return a layer's number of distinct shards.

    KV heads are replicated if ranks outnumber them.
    """
    heads = text_config(config).get("num_key_value_heads") if leaf in ("k_proj", "v_proj") else None
    return min(tp, heads or tp)


def count_obstacles(config: Config, deployment: Deployment) -> dict[str, str]:
    """Return the counts of heads or experts that don't divide among the ranks, with the reasons."""
    text, tp, experts = text_config(config), deployment.tp, expert_count(config)
    uneven = [key for key in _HEAD_COUNTS if (text.get(key) or 0) % tp]
    # With fewer KV heads than ranks, the heads are replicated, so `tp` must be a multiple of them.
    kv_heads = text.get("num_key_value_heads") or tp
    if kv_heads % tp and tp % kv_heads:
        uneven.append("num_key_value_heads")
    counts = {key: f"{text[key]} heads" for key in uneven}
    # vLLM alone would take a remainder, which leaves some of its ranks waiting for the others.
    if deployment.ep and experts % tp:
        counts["the routed experts"] = f"{experts} experts"
    return {key: f"{count} do not divide among {tp} ranks" for key, count in counts.items()}
