"""Find the checkpoints to compare, and refuse from their headers any that can't be scored."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from quant_pipeline.checkpoint.config import Config, expert_count, text_config
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.hub.fetch import ModelRef
from quant_pipeline.hub.names import is_on_hub
from quant_pipeline.hub.pinned import unchanged
from quant_pipeline.inspector.files.all_rules import is_decodable
from quant_pipeline.inspector.files.tensors import check_tensors
from quant_pipeline.inspector.files.tokenizer import compare_tokenizers
from quant_pipeline.inspector.locate import open_checkpoint
from quant_pipeline.inspector.stored import LAYOUTS, StoredCheckpoint, UnreadableConfig
from quant_pipeline.stages.services import Hub
from quant_pipeline.store.releases import Release


@dataclass(frozen=True)
class Candidate:
    # The checkpoint as the user named it, or a release's folder.
    name: str
    ref: ModelRef
    release: Release | None
    # The size of its tensors, and what its config declares. An unquantized model has no layout.
    bytes: int
    layout: str | None
    schemes: list[str]
    kv_cache: str | None
    # Whether its dequantized weights are all there is to it: it changes no activation.
    is_weight_only: bool
    is_rotated: bool
    notes: list[str]

    @property
    def address(self) -> str:
        return _address(self.ref)

    @contextmanager
    def opened(self, hub: Hub) -> Iterator[StoredCheckpoint]:
        """Open the pinned files with their weights. A copy from S3 lasts only for the block."""
        with unchanged(self.ref, hub.resolve), open_checkpoint(self.address, True) as stored:
            yield stored


def find_candidates(
    hub: Hub, model: ModelRef, names: Sequence[str], releases: Sequence[Release]
) -> tuple[list[Candidate], list[str]]:
    """Describe the releases and the named checkpoints, each of them once.

    A release that can't be scored is left out, since the user didn't ask for it. The second list
    says why.
    """
    listed = [(next(iter(release.checkpoints.values())), release) for release in releases]
    found: dict[ModelRef, Candidate] = {}
    original, left_out = hub.fetch_config(model), []
    for name, release in (*listed, *((name, None) for name in names)):
        try:
            if (ref := hub.resolve(name)) not in found:
                with open_checkpoint(_address(ref), weights=False) as stored:
                    found[ref] = _describe(name, ref, release, stored, original, model)
        except Refusal as refusal:
            if not release or isinstance(refusal, Unavailable):
                raise
            left_out.append(f"The {release.format} release is left out. {refusal.cause}")
    return [*found.values()], left_out


def _address(ref: ModelRef) -> str:
    return f"{ref.name}@{ref.revision}" if is_on_hub(ref.name) else ref.name


def _describe(
    name: str,
    ref: ModelRef,
    release: Release | None,
    stored: StoredCheckpoint,
    original: Path,
    model: ModelRef,
) -> Candidate:
    if reason := _why_unreadable(stored):
        cause = f"{name} can't be dequantized. {reason}"
        raise Refusal(cause, "Leave it out. `quant-pipeline check` says more about it.")
    configs = read_config(original), stored.config
    ours, theirs = (text_config(config).get("vocab_size") for config in configs)
    if ours and theirs and ours != theirs:
        cause = f"{name} has a vocabulary of {theirs:,} tokens, and {model.name} one of {ours:,}."
        raise Refusal(cause, "Give checkpoints that were made from MODEL.")
    notes = [
        f"{finding.subject}: {finding.message} KL is measured on the original's tokens."
        for finding in compare_tokenizers(stored.folder, original)
        if finding.severity == "error"
    ]
    if changes := ", and ".join(_changed_sizes(*configs)):
        notes.append(f"It is not a quantization of this model: {changes}.")
    if release and release.revision != model.revision:
        notes.append(f"It was made from revision {release.revision[:8]} of the model.")
    size = sum(info.end - info.start for info in stored.headers.values())
    if not stored.method:
        return Candidate(name, ref, release, size, None, [], None, True, False, notes)
    declared, used = stored.declared, dict.fromkeys(s for _, s in stored.known.values())
    if declared.kv_cache not in (None, "fp8"):
        notes.append(f"Its KV cache ({declared.kv_cache}) is scored as if it were unquantized.")
    changes_inputs = declared.kv_cache or declared.rotations or any(s.inputs for s in used)
    schemes = [*dict.fromkeys(scheme.name for scheme in used)]
    declaration = declared.layout, schemes, declared.kv_cache, not changes_inputs
    return Candidate(name, ref, release, size, *declaration, bool(declared.rotations), notes)


def _changed_sizes(original: Config, checkpoint: Config) -> Iterator[str]:
    """Name the sizes that no quantization changes, if both configs give them and they differ."""
    ours, theirs = (
        {
            "number of layers": text_config(config).get("num_hidden_layers"),
            "hidden size": text_config(config).get("hidden_size"),
            "number of experts": expert_count(config),
        }
        for config in (original, checkpoint)
    )
    for name in ours:
        if None not in (ours[name], theirs[name]) and ours[name] != theirs[name]:
            yield f"its {name} is {theirs[name]}, not {ours[name]}"


def _why_unreadable(stored: StoredCheckpoint) -> str | None:
    if not stored.method:
        return None
    if stored.method not in LAYOUTS:
        return f"Its quant_method is {stored.method!r}, and only {', '.join(LAYOUTS)} can be read."
    try:
        if is_decodable(stored):
            return None
    except UnreadableConfig as error:
        return f"Its config does not follow the schema of the {stored.method} layout ({error})."
    faults = (f for f in check_tensors(stored) if f.severity != "warning")
    otherwise = "A quantized layer has no scheme, or a transform is not a plain Hadamard rotation."
    return next((f"{fault.subject}: {fault.message}" for fault in faults), otherwise)
