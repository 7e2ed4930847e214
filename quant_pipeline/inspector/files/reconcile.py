"""Check that a checkpoint's config, index and files agree, by the same rules as for a source."""

from collections.abc import Iterator, Sequence

from quant_pipeline.checkpoint.config import expert_count, is_tied, text_config
from quant_pipeline.checkpoint.files import same_values
from quant_pipeline.checkpoint.names import expert_number
from quant_pipeline.checkpoint.optional_parts import OptionalParts
from quant_pipeline.checkpoint.shards import holders, reconcile_shards, unnamed_class
from quant_pipeline.checkpoint.tied_head import own_head
from quant_pipeline.engines.architectures import architecture
from quant_pipeline.engines.engine import Engine
from quant_pipeline.errors import Refusal
from quant_pipeline.inspector.files.against_source import logical_shapes
from quant_pipeline.inspector.stored import StoredCheckpoint, decoder_layer
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding


def check_index(checkpoint: StoredCheckpoint) -> Iterator[Finding]:
    """Check the index against the shards. This works in any layout, even an unknown one."""
    found, shards = checkpoint.files.found, checkpoint.shards
    yield from reconcile_shards(checkpoint.config, found, shards)
    for name, (*earlier, last) in holders(found, shards).items():
        for file in earlier:
            if not same_values(shards[file][name], shards[last][name]):
                yield rules.WEIGHTS_KEPT.error(
                    name,
                    f"The copies of this tensor in {file} and {last} differ, so the model's output "
                    "depends on the order of loading.",
                    "Delete all but the correct copy.",
                )
    yield from unnamed_class(checkpoint.config)


def check_tied_head(checkpoint: StoredCheckpoint, engines: Sequence[Engine]) -> Iterator[Finding]:
    config, rule = checkpoint.config, rules.CONFIG_KEPT
    if not is_tied(config) or checkpoint.quantized_head:
        return
    if head := own_head(checkpoint.headers):
        tying_engines = [
            str(engine) for engine in engines if not engine.contract.unties_a_stored_head
        ]
        yield rule.finding(
            "error" if tying_engines else "warning",
            head,
            "The stored head differs from the embeddings, although config.json ties them. "
            f"{' and '.join(tying_engines) or 'Some engines'} would use the embeddings in its "
            "place.",
            "Set tie_word_embeddings to false.",
        )
    text_is_untied = text_config(config).get("tie_word_embeddings") is False
    if text_is_untied and not any(name.endswith("lm_head") for name in checkpoint.modules):
        yield rule.warning(
            "lm_head",
            "The files hold no output head. config.json ties it to the embeddings, but its "
            "text_config doesn't, so the head may have been lost.",
            "Add --source to compare with the original.",
        )


def check_against_class(checkpoint: StoredCheckpoint) -> Iterator[Finding]:
    """Compare the tensors' names and shapes with those of the model's transformers class."""
    from quant_pipeline.models.reconcile import reconcile_model
    from quant_pipeline.models.skeleton import build_skeleton, names_a_foreign_class

    try:
        skeleton = build_skeleton(checkpoint.folder)
    except Refusal as refusal:
        if names_a_foreign_class(checkpoint.config):
            message = (
                f"`architectures` names a class that doesn't suit `model_type`. {refusal.cause}"
            )
            yield rules.CONFIG_KEPT.error("config.json: architectures", message, refusal.fix)
        else:
            message = f"The tensors were not compared with the model's class. {refusal.cause}"
            yield rules.TENSOR_NAMES.unchecked("config.json", message)
        return
    shapes = logical_shapes(checkpoint)
    if checkpoint.declared.rotations:
        # A transform may store its matrix beside the layer that it rotates.
        shapes = {
            n: shapes[n] for n in shapes if not n.endswith(("_input.weight", "_output.weight"))
        }
    yield from reconcile_model(checkpoint.config, skeleton, shapes)


def needs_its_class(checkpoint: StoredCheckpoint) -> bool:
    """Return whether the headers show something suspicious that only the model's class can settle.

    Building the class imports transformers, which takes longer than all the other checks together.
    """
    config, text = checkpoint.config, text_config(checkpoint.config)
    # Servers build the class that `architectures` names, which may not suit this model type.
    family = str(config.get("model_type")).removesuffix("_text").replace("_", "")
    if architecture(config).replace("_", "").lower().partition("for")[0] != family:
        return True
    # Each class decides which layers have biases. Qwen2 has them whatever the config says.
    expects_biases = any(key.endswith("bias") and text[key] is True for key in text)
    if expects_biases or str(text.get("model_type")).startswith("qwen2"):
        return True
    parts, experts = OptionalParts(config), expert_count(config)
    sizes = {
        "embed_tokens": (text.get("vocab_size"), text.get("hidden_size")),
        "lm_head": (text.get("vocab_size"), text.get("hidden_size")),
        "mlp.down_proj": (text.get("hidden_size"), text.get("intermediate_size")),
    }
    for name, shape in logical_shapes(checkpoint).items():
        if parts.part_of(name):
            continue
        implied = (size for module, size in sizes.items() if name.endswith(f"{module}.weight"))
        if (
            name.endswith(".bias")
            or shape not in (None, next(implied, shape))
            or (decoder_layer(name) and not checkpoint.is_in_decoder(name))
            or (expert_number(name) or -1) >= experts
        ):
            return True
    return False
