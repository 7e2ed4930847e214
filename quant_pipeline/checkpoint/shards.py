"""Whether a model's index, its shards and its config's optional parts agree.

A source and a checkpoint under `check` get the same findings. Only headers are needed.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checkpoint.optional_parts import MTP, OptionalParts
from quant_pipeline.checkpoint.weight_files import REFETCH, WeightFiles
from quant_pipeline.errors import Refusal
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding

REWRITE_INDEX = "Save the model again, or correct the weight_map of its index."

# The names of the tensors in each weight file that exists.
Shards = Mapping[str, Collection[str]]


def holders(found: WeightFiles, shards: Shards) -> dict[str, list[str]]:
    """The files that hold each tensor of the model. Loaders end up with the last one's values."""
    held = defaultdict(list)
    for file, tensors in shards.items():
        for name in filter(lambda name: found.takes(file, name), tensors):
            held[name].append(file)
    return dict(held)


def unnamed_class(config: Config) -> Iterator[Finding]:
    classes = config.get("architectures")
    if not (classes and isinstance(classes, list)):
        yield rules.CONFIG_KEPT.warning(
            "config.json: architectures",
            "config.json has no list of `architectures`, by which servers choose the model's "
            "class. transformers goes by `model_type`.",
            'Name the class, as in ["LlamaForCausalLM"]. Exports of `quant-pipeline run` do so.',
        )


def reconcile_shards(config: Config, found: WeightFiles, shards: Shards) -> Iterator[Finding]:
    """An error means that weights are lost. A warning says how loaders resolve a disagreement."""
    rule, held, listed = rules.WEIGHTS_KEPT, holders(found, shards), found.weight_map or {}
    for file in (file for file in found.files if file not in shards):
        yield rule.error(file, f"The shard {file} is missing.", REFETCH)
    for name, file in listed.items():
        if name not in held and file in shards:
            yield rule.error(name, f"{found.index} lists {name}, which no shard holds.", REFETCH)
        elif name in held and file not in held[name]:
            message = f"{found.index} places it in {file}, but it is read from {held[name][-1]}."
            yield rule.warning(name, message, REWRITE_INDEX)
    for name, files in held.items():
        if len(files) > 1:
            message = f"It is stored in {' and '.join(files)}. It is read from the last of these."
            yield rule.warning(name, message, "Keep only the copy that is meant.")
        if listed and name not in listed and name not in found.unlisted:
            message = f"{found.index} omits it. Loaders still read it from {files[-1]}."
            yield rule.warning(name, message, REWRITE_INDEX)
    for file in sorted({*found.unlisted.values()}):
        first = min(name for name in found.unlisted if found.unlisted[name] == file)
        yield rule.warning(
            file,
            f"It holds tensors that config.json describes, such as {first}, but no index lists "
            "it, so some loaders skip it. They are taken as part of the model.",
            "List its tensors in the index, as the exports of `quant-pipeline run` do.",
        )
    if MTP in OptionalParts(config).lacking(held):
        yield rule.warning(
            MTP,
            "The config describes MTP layers that the files lack, so speculative decoding with "
            "them can't work.",
            "Copy them from the original model, or set their number to 0 in config.json.",
        )


def refuse_errors(findings: Iterable[Finding]) -> None:
    """What is an error in a checkpoint is a reason not to start on a source."""
    errors = (finding for finding in findings if finding.severity == "error")
    for first in rules.summarized(errors, shown=1):
        raise Refusal(first.message, first.fix)
