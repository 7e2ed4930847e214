"""The `calibration_dataset` stage: token ids in three parts, and what is known about them."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quant_pipeline.checkpoint.config import sees_images
from quant_pipeline.checkpoint.file_names import is_card_or_licence
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.checkpoint.source_files import local_files
from quant_pipeline.data.limits import refuse_too_many_tokens
from quant_pipeline.data.sources import SELF, Files, open_source
from quant_pipeline.fs.digests import file_digest, value_digest
from quant_pipeline.schema.facts import DatasetFacts
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.schema.request import Options

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor

    from quant_pipeline.data.parts import Part

TOKENS_FILE = "tokens.safetensors"
EXAMPLES = 3
EXAMPLE_TOKENS = 128


def dataset_identity(request: Options, source: Path) -> dict[str, Any]:
    """Return the inputs of the data set's cache key, except the weights that generate `self`."""
    samples, length = _size(request)
    with_images = sees_images(read_config(source))
    # Any of the model's small files may be read by its tokenizer, its processor or their code.
    others = local_files(source).others
    files = [
        name for name in others if not (is_card_or_licence(name) or name.endswith(".safetensors"))
    ]

    def pin(text: str) -> dict[str, Any] | str:
        return SELF if text == SELF else source_identity(text, request, with_images)

    return {
        "calibration": [*map(pin, request.calibration)],
        "evaluation": request.evaluation and pin(request.evaluation),
        "column": request.column,
        "samples": samples,
        "length": length,
        "tokenizer": value_digest({name: file_digest(source / name) for name in files}),
    }


def source_identity(text: str, request: Options, with_images: bool) -> dict[str, Any]:
    """Return a source's part of the cache key. `with_images` adds the image files that it names."""
    identity = (source := open_source(text)).identity()
    if with_images and isinstance(source, Files):
        from quant_pipeline.data.named_images import named_images

        if images := named_images(source, request.column, *_size(request)):
            identity["images"] = value_digest(images)
    return identity


def refuse_oversized_generation(
    request: Options, config_folder: Path, device: str, data_free: bool = False
) -> None:
    """Refuse `self` for a model that won't fit, before its weights are fetched."""
    if generates_own_data(request, data_free):
        from quant_pipeline.data.generation import refuse_model_that_does_not_fit

        refuse_model_that_does_not_fit(config_folder, device)


def generates_own_data(request: Options, data_free: bool = False) -> bool:
    """Return whether the model generates any data. If not, no weights or device are needed."""
    if data_free and request.evaluation:
        return request.evaluation == SELF
    return SELF in (*request.calibration, request.evaluation)


def build_dataset(
    request: Options,
    source: Path,
    out: Path,
    device: str,
    data_free: bool = False,
    quote_data: bool = False,
    only_evaluation: bool = False,
) -> Outcome:
    """Tokenize the data into `out`, and check it. With `data_free`, keep only the held-out part.

    With `quote_data`, the facts include samples of the data and the names of its files. That is for
    the terminal only, since a run's facts are published in its release.

    With `only_evaluation`, the held-out part has all of the `samples`, from the evaluation data.
    """
    import numpy as np
    import torch

    from quant_pipeline.data.checks import check_dataset
    from quant_pipeline.data.gathering import gather_parts
    from quant_pipeline.data.parts import Part, part_sizes
    from quant_pipeline.data.tokenizer import Tokenizer
    from quant_pipeline.runtime.images import save_images
    from quant_pipeline.runtime.unscored import save_unscored

    samples, length = _size(request)
    sizes = part_sizes(samples) | ({"held_out": samples} if only_evaluation else {})
    data_free = data_free or only_evaluation
    needed = {"held_out": sizes["held_out"]} if data_free else sizes
    # A data-free run still splits the data into all three parts where that decides which documents
    # are held out, so that it is scored on the same data as other methods.
    split_sizes = (
        needed if data_free and (request.evaluation or generates_own_data(request)) else sizes
    )
    tokenizer = Tokenizer(source, request.trust_remote_code)
    # Another seed keeps generated evaluation data apart from what releases were calibrated on.
    seed = int(only_evaluation)
    parts, tallies = gather_parts(request, split_sizes, length, source, tokenizer, device, seed)
    parts = {name: parts[name] if name in needed else Part([], frozenset()) for name in sizes}
    ids = {name: np.array(parts[name].sequences, dtype="<i8").reshape(-1, length) for name in sizes}
    save_tokens(out, {name: torch.from_numpy(array) for name, array in ids.items()})

    facts: DatasetFacts = {
        "samples": len(ids["calibration"]),
        "length": length,
        "tokens": ids["calibration"].size,
        "sequences": {name: len(array) for name, array in ids.items()},
        "rows_read": sum(tally.rows_read for tally in tallies),
        "rows_skipped": sum(tally.skipped.total() for tally in tallies),
        "sources": [tally.as_json(quote_data) for tally in tallies],
        "digest": _digest(*ids.values()),
        "held_out_digest": _digest(ids["held_out"]),
    }
    if only_evaluation:
        facts["documents"] = [*parts["held_out"].bundles]
    if quote_data:
        openings = ids["calibration"][:EXAMPLES, :EXAMPLE_TOKENS]
        facts["examples"] = [tokenizer.decode(row.tolist()) for row in openings]
    if images := [bundle for part in parts.values() for bundle in part.illustrated]:
        save_images(
            out,
            [(torch.from_numpy(b.sequences[0]), b.illustrated) for b in images if b.illustrated],
        )
        files = {name: _image_files(part) for name, part in parts.items()}
        facts["images"] = {name: len(part_files) for name, part_files in files.items()}
        held_out = (np.frombuffer(file, np.uint8) for file in files["held_out"])
        facts["held_out_digest"] = _digest(ids["held_out"], *held_out)
    if any(part.unscored for part in parts.values()):
        save_unscored(
            out,
            [
                (torch.from_numpy(part.sequences[number]), spans)
                for part in parts.values()
                for number, spans in part.unscored.items()
            ],
        )
        facts["prefix_tokens"] = {name: _prefix_tokens(part) for name, part in parts.items()}
    if unscored := parts["held_out"].unscored:
        # Scores are comparable only if they skip the same positions, so those enter the digest.
        facts["held_out_digest"] = value_digest([facts["held_out_digest"], [*unscored.items()]])
    fillers = {tokenizer.inner.pad_token_id, tokenizer.inner.unk_token_id} - {None}
    checks = check_dataset(parts, needed, length, fillers, read_config(source), tallies)
    return Outcome(facts, checks)


def save_tokens(folder: Path, parts: "dict[str, Tensor]") -> None:
    from safetensors.torch import save_file

    folder.mkdir(parents=True, exist_ok=True)
    # Copy the tensors, because safetensors refuses views that share memory.
    copies = {name: ids.long().cpu().clone().contiguous() for name, ids in parts.items()}
    save_file(copies, folder / TOKENS_FILE)


def load_tokens(folder: Path, part: str) -> "Tensor":
    """Load one part's token ids, as int64 of shape [sequences, length].

    Weights are fitted to "calibration", plans are compared on "search", and the reported quality is
    measured on "held_out".
    """
    from safetensors import safe_open

    with safe_open(folder / TOKENS_FILE, "pt") as file:
        return file.get_tensor(part)


def stored_parts(folder: Path) -> list[str]:
    from safetensors import safe_open

    with safe_open(folder / TOKENS_FILE, "pt") as file:
        return [*file.keys()]


def _prefix_tokens(part: "Part") -> int:
    return sum(
        len({position for span in spans for position in range(*span)})
        for spans in part.unscored.values()
    )


def _image_files(part: "Part") -> list[bytes]:
    return [
        file
        for bundle in part.illustrated
        if bundle.illustrated
        for file in bundle.illustrated.files
    ]


def _digest(*parts: "ndarray") -> str:
    digest = hashlib.sha256()
    for ids in parts:
        digest.update(repr(ids.shape).encode() + ids.tobytes())
    return digest.hexdigest()


def _size(request: Options) -> tuple[int, int]:
    if request.samples is None or request.length is None:
        raise ValueError("the request's samples and length must be filled in")
    refuse_too_many_tokens(request.samples, request.length)
    return request.samples, request.length
