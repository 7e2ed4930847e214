"""Mixes a request's sources, and splits them into the calibration, search and held-out parts."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from quant_pipeline.checkpoint.config import sees_images
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.data.documents import DUPLICATE, Tally, read_documents
from quant_pipeline.data.image_chats import ImageChats
from quant_pipeline.data.packing import Bundle, bundle_documents, unseen
from quant_pipeline.data.parts import Part, fill_parts, interleave
from quant_pipeline.data.prefixes import Prefixes
from quant_pipeline.data.rows import normalize_name
from quant_pipeline.data.sources import SELF, open_source
from quant_pipeline.data.tokenizer import Tokenizer
from quant_pipeline.errors import Refusal
from quant_pipeline.schema.request import Options

# Generate at most this many times the sequences needed, in case the model repeats itself.
MAX_GENERATION_FACTOR = 3


def gather_parts(
    options: Options,
    sizes: dict[str, int],
    length: int,
    model: Path,
    tokenizer: Tokenizer,
    device: str,
    seed: int = 0,
) -> tuple[dict[str, Part], list[Tally]]:
    """Return the parts by name, and a tally of the rows of each source.

    `seed` is that of the text that the model generates.
    """
    jobs = [(list(dict.fromkeys(options.calibration)), dict(sizes))]
    if options.evaluation:
        jobs.append(([options.evaluation], {"held_out": jobs[0][1].pop("held_out")}))
    is_single_source = len(jobs[0][0]) == 1
    parts: dict[str, Part] = {}
    tallies: list[Tally] = []
    for sources, part_sizes in (job for job in jobs if job[1]):
        # A single source must have the --column. In a mix, it applies to the sources that have it.
        required = is_single_source and "calibration" in part_sizes
        total = sum(part_sizes.values())
        mix = _Mix(sources, total, length, options.column, required, model, tokenizer, device, seed)
        parts |= fill_parts(mix.read, part_sizes)
        if "calibration" not in part_sizes and mix.prefixes.shared:
            # The first document with a shared prefix treats it as ordinary text, so calibration
            # sees the prefix once. Evaluation data is read again with the prefixes known, so that
            # none is ever scored.
            mix.known_prefixes = sorted(mix.prefixes.shared)
            parts |= fill_parts(mix.read, part_sizes)
        tallies += mix.tallies
    for tally in tallies:
        _refuse_textless(tally)
    used = {normalize_name(name) for tally in tallies for name in tally.columns}
    if options.column and used and normalize_name(options.column) not in used:
        cause = f"No source has a column {options.column!r}."
        raise Refusal(cause, "Check the spelling, or leave --column out.")
    return parts, tallies


@dataclass
class _Mix:
    """Sources that are read round-robin, so that each gives an equal share of the sequences."""

    sources: list[str]
    sequence_count: int
    length: int
    column: str | None
    column_is_required: bool
    model: Path
    tokenizer: Tokenizer
    device: str
    seed: int
    tallies: list[Tally] = field(default_factory=list)
    known_prefixes: list[str] = field(default_factory=list)
    prefixes: Prefixes = field(default_factory=Prefixes)

    def read(self, depth: int) -> Iterator[Bundle]:
        self.tallies, self.prefixes = [], Prefixes([*self.known_prefixes])
        documents: set[bytes] = set()
        sequences: set[bytes] = set()
        return interleave(
            self._generate(sequences)
            if address == SELF
            else self._read_source(address, depth, documents, sequences)
            for address in self.sources
        )

    def _read_source(
        self, address: str, depth: int, seen_documents: set[bytes], seen_sequences: set[bytes]
    ) -> Iterator[Bundle]:
        source = open_source(address)
        self.tallies.append(tally := Tally(source.name))
        is_multimodal = sees_images(read_config(self.model))
        images = ImageChats(self.model, self.length, self.tokenizer) if is_multimodal else None
        documents = read_documents(
            source.rows(self.column),
            self.tokenizer.render,
            tally,
            seen_documents,
            self.column,
            self.column_is_required,
            images.illustrate if images else None,
        )
        pack = images.pack if images else None
        yield from bundle_documents(
            documents,
            self.tokenizer,
            self.length,
            depth,
            seen_sequences,
            self.prefixes,
            tally,
            pack,
        )

    def _generate(self, seen: set[bytes]) -> Iterator[Bundle]:
        from quant_pipeline.data.generation import generate_sequences

        self.tallies.append(tally := Tally(SELF))
        share = -(-self.sequence_count // len(self.sources))
        generated = generate_sequences(
            self.model, self.tokenizer, share, self.length, self.device, self.seed
        )
        for sequence in unseen(
            islice(generated, MAX_GENERATION_FACTOR * self.sequence_count), seen
        ):
            tally.rows_read += 1
            yield Bundle([sequence], [])


def _refuse_textless(tally: Tally) -> None:
    if tally.rows_read > tally.skipped.total() - tally.skipped[DUPLICATE]:
        return
    if not tally.rows_read:
        raise Refusal(f"{tally.source} has no rows.", "Give a source that holds some text.")
    reason = tally.skipped.most_common(1)[0][0]
    detail = f" ({tally.details[reason]})" if tally.details[reason] else ""
    raise Refusal(
        f"None of the {tally.rows_read:,} rows of {tally.source} can be used, starting at "
        f"{tally.first[reason].place}: {reason}{detail}.",
        "Name the column that holds the text with --column, or correct the rows.",
    )
