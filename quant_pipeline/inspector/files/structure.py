"""Find wrong names, missing weights and config errors without comparing to the source."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import product

from quant_pipeline.checkpoint.config import expert_count, is_qwen3_5, is_tied, text_config
from quant_pipeline.checkpoint.names import COLUMN_PARALLEL, ROW_PARALLEL, experts_name
from quant_pipeline.inspector.stored import StoredCheckpoint, decoder_layer
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding

# Matches a name in which saving a wrapped model repeated a level, or left the wrapper's in.
_DRIFT = re.compile(
    r"(^|\.)(\w*[a-z]\w*)\.\2\.|language_model\.(model\.)?language_model\."
    r"|(^|\.)(_orig_mod|_fsdp_wrapped_module|orig_layer|base_layer)\.|^module\."
)
# Matches Mixtral experts with in-memory projection names under the on-disk module name.
_HALF_RENAMED = re.compile(r"\.block_sparse_moe\.experts\.\d+\.(gate|up|down)_proj$")
# A module that has the key's linear layer must also have the listed ones.
_COMPANIONS = {
    "gate_proj": ("up_proj", "down_proj"),
    "w3": ("w1", "w2"),
    "k_proj": ("q_proj",),
    "v_proj": ("q_proj", "k_proj"),
}
# If any decoder layer has one of these norms, so must every layer with the module that it feeds.
_NORMS = {".input_layernorm": ".self_attn.q_proj", ".post_attention_layernorm": ".mlp."}
_PROJECTIONS = {*ROW_PARALLEL, *COLUMN_PARALLEL}


def check_names(checkpoint: StoredCheckpoint) -> Iterator[Finding]:
    config = checkpoint.config
    embedded_under = [
        name.removesuffix("embed_tokens")
        for name in checkpoint.modules
        if name.endswith("embed_tokens") and not re.search(r"\.\d+\.|mtp|vis|audio", name)
    ]
    # Qwen3.5's text-only class is loaded from its multimodal class's names.
    has_parts = is_qwen3_5(config) or any(
        key.endswith("_config") and isinstance(part, dict) and "hidden_size" in part
        for key, part in config.items()
    )
    for name in checkpoint.modules:
        layer, drift = decoder_layer(name), _DRIFT.search(f"{name}.")
        # A few architectures do repeat a module name, but only inside a decoder layer.
        if drift and not (drift[2] and re.search(r"\.\d+\.", name[: drift.start() + 1])):
            fault = f"No architecture has {drift[0].strip('.')!r} in its names."
        elif _HALF_RENAMED.search(name) and _beside_a_gate(name, checkpoint):
            fault = "Loaders expect these experts' projections to be named w1, w2 and w3."
        elif "language_model." in name and not has_parts:
            fault = "The config describes a plain decoder, which has no language_model level."
        elif layer and len(embedded_under) == 1 and not name.startswith(embedded_under[0]):
            fault = (
                f"The embeddings have the prefix {embedded_under[0]!r}, but this layer does not."
            )
        else:
            continue
        yield rules.TENSOR_NAMES.error(name, fault)


def _beside_a_gate(expert: str, checkpoint: StoredCheckpoint) -> bool:
    """Tell Mixtral's experts from Granite's, which have a `router` and do use these names."""
    return f"{expert.partition('.experts.')[0]}.gate" in checkpoint.modules


def check_config(checkpoint: StoredCheckpoint) -> Iterator[Finding]:
    text = text_config(checkpoint.config)
    kinds, depth = text.get("layer_types"), text.get("num_hidden_layers")
    if isinstance(kinds, list) and depth and len(kinds) < depth:
        yield rules.CONFIG_KEPT.error(
            "config.json: layer_types", f"The list has {len(kinds)} entries for {depth} layers."
        )


def check_completeness(checkpoint: StoredCheckpoint) -> Iterator[Finding]:
    text, names = text_config(checkpoint.config), checkpoint.modules.keys()
    missing = dict(_missing_from_layers(checkpoint))
    if not any(re.search(r"embed|wte", name) for name in names):
        missing["embed_tokens"] = "The files hold no embeddings."
    outer = [name for name in names if not decoder_layer(name) and "mtp" not in name]
    if any(name.endswith(".input_layernorm") for name in names) and not any(
        re.search("norm|ln_", name) for name in outer
    ):
        missing["norm"] = "The decoder layers have norms, but the files hold no final norm."
    untied = "tie_word_embeddings" in {*checkpoint.config, *text} and not is_tied(checkpoint.config)
    if untied and not any(re.search(r"(head|embed_out|output(_layer)?)$", name) for name in names):
        missing["lm_head"] = "The embeddings are not tied, and the files hold no output head."
    if checkpoint.config.get("vision_config") and not any(re.search("vi[st]", n) for n in names):
        missing["vision_config"] = "The config describes a vision encoder that the files lack."
    for subject, message in missing.items():
        yield rules.WEIGHTS_KEPT.error(subject, message)


def _missing_from_layers(checkpoint: StoredCheckpoint) -> Iterator[tuple[str, str]]:
    text = text_config(checkpoint.config)
    depth = text.get("num_hidden_layers") or 0
    layers: dict[int, set[str]] = defaultdict(set)
    stack = ""
    for name in checkpoint.modules:
        if (layer := decoder_layer(name)) and layer[1] < depth:
            layers[layer[1]].add(name.removeprefix(layer[0]))
            stack = layer[0].rpartition(".")[0]
    if not layers:
        return
    for index in sorted({*range(depth)} - layers.keys()):
        yield f"{stack}.{index}", f"The config has {depth} layers, but the files lack this one."
    everything = set().union(*layers.values())
    # These models' later layers have no key or value projections of their own.
    shares_keys = text.get("num_kv_shared_layers") or text.get("attention_k_eq_v")
    for index, modules in sorted(layers.items()):
        absent = _absent_companions(modules, expert_count(checkpoint.config))
        if not shares_keys:
            absent |= _absent_siblings(modules, layers.values())
        for norm, reader in _NORMS.items():
            if norm in everything - modules and any(m.startswith(reader) for m in modules):
                absent.add(norm)
        for module in sorted(absent):
            yield (
                f"{stack}.{index}{module}",
                "This module is missing, although the rest of its layer is present.",
            )


def _absent_companions(modules: set[str], experts: int) -> set[str]:
    """Return the modules that a decoder layer lacks, judging by the modules that it has."""
    required = set()
    for module in modules:
        parent, _, leaf = module.rpartition(".")
        required |= {
            f"{parent}.{other}" for other in _COMPANIONS.get(leaf, ()) if _pairs(parent, leaf)
        }
    # Every expert must have each projection that any expert has.
    for stem, leaf in {(experts_name(m), m.rpartition(".")[2]) for m in modules if experts_name(m)}:
        required |= {f"{stem}.{expert}.{leaf}" for expert in range(experts)}
    return required - modules


def _pairs(parent: str, leaf: str) -> bool:
    """Return whether a layer implies its companions. An attention's `gate_proj` does not."""
    return leaf != "gate_proj" or not re.search("att|mixer", parent)


def _absent_siblings(modules: set[str], layers: Iterable[set[str]]) -> set[str]:
    """Return the projections that a module lacks, compared with the same module in other layers.

    Only a strict subset counts. Hybrid models use one name for different kinds of module, but then
    each kind has layers that the other lacks.
    """
    parents = {m.rpartition(".")[0] for m in modules if m.rpartition(".")[2] in _PROJECTIONS}
    absent = set()
    for parent, other in product(parents, {frozenset(layer) for layer in layers}):
        here, there = (
            {m for m in names if m.rpartition(".")[0] == parent} for names in (modules, other)
        )
        if here < there and not parent.endswith("mixer"):
            absent |= {m for m in there - here if m.rpartition(".")[2] in _PROJECTIONS}
    return absent
