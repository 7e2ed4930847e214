"""Check that a model's index, its shards and the optional parts in its config agree.

The same rules apply to a source and to a checkpoint under `check`. They need only the headers.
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
    """Map each tensor to the files that hold it. Loaders keep the values from the last file."""
    files_by_tensor = defaultdict(list)
    for file, tensors in shards.items():
        for name in filter(lambda name: found.takes(file, name), tensors):
            files_by_tensor[name].append(file)
    return dict(files_by_tensor)


def unnamed_class(config: Config) -> Iterator[Finding]:
    """Warn about a config that has no `architectures` list."""
    classes = config.get("architectures")
    if not (classes and isinstance(classes, list)):
        yield rules.CONFIG_KEPT.warning(
            "config.json: architectures",
            "config.json has no `architectures` list, which servers use to choose the model "
            "class. Only transformers can rely on `model_type` instead.",
            'Name the class, as in ["LlamaForCausalLM"]. Exports of `quant-pipeline run` do so.',
        )


def reconcile_shards(config: Config, found: WeightFiles, shards: Shards) -> Iterator[Finding]:
    """Report disagreements between the index, the shards and the config.

    An error means that weights are missing. A warning explains how loaders resolve the
    disagreement.
    """
    rule, stored, listed = rules.WEIGHTS_KEPT, holders(found, shards), found.weight_map or {}
    for file in (file for file in found.files if file not in shards):
        yield rule.error(file, f"The shard {file} is missing.", REFETCH)
    for name, file in listed.items():
        if name not in stored and file in shards:
            yield rule.error(name, f"{found.index} lists {name}, which no shard holds.", REFETCH)
        elif name in stored and file not in stored[name]:
            message = (
                f"{found.index} places this tensor in {file}, but it is read from "
                f"{stored[name][-1]}."
            )
            yield rule.warning(name, message, REWRITE_INDEX)
    for name, files in stored.items():
        if len(files) > 1:
            message = f"This tensor is stored in {' and '.join(files)}. Loaders use the last copy."
            yield rule.warning(name, message, "Delete all but the correct copy.")
        if listed and name not in listed and name not in found.unlisted:
            message = f"{found.index} omits this tensor. Loaders still read it from {files[-1]}."
            yield rule.warning(name, message, REWRITE_INDEX)
    for file in sorted({*found.unlisted.values()}):
        first = min(name for name in found.unlisted if found.unlisted[name] == file)
        yield rule.warning(
            file,
            f"This file holds tensors that config.json describes, such as {first}, but no index "
            "lists it, so some loaders skip it. Its tensors are treated as part of the model.",
            "List its tensors in the index, as the exports of `quant-pipeline run` do.",
        )
    if MTP in OptionalParts(config).lacking(stored):
        yield rule.warning(
            MTP,
            "The config describes MTP layers that the files lack, so speculative decoding with "
            "them can't work.",
            "Copy them from the original model, or set their number to 0 in config.json.",
        )


def refuse_errors(findings: Iterable[Finding]) -> None:
    """Turn the first error among a source's findings into a refusal."""
    errors = (finding for finding in findings if finding.severity == "error")
    for first in rules.summarized(errors, shown=1):
        raise Refusal(first.message, first.fix)
