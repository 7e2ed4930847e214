"""Checks that there are enough real tokens, and that no data is in two parts of the data set."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from quant_pipeline.checkpoint.config import Config, context_length, text_config
from quant_pipeline.data.documents import DUPLICATE, EMPTY, MEDIA, Tally
from quant_pipeline.data.parts import Part
from quant_pipeline.data.templates import TOOL_CALLS, TOOLS, TRACES
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding

MAX_FILLER_SHARE = 0.5
# Dropping these, or whole messages, changes what the model is calibrated on, so it is a warning.
# Other dropped fields are labels, or the template also strips them when the model is served.
SUBSTANTIAL = (TRACES, TOOLS, TOOL_CALLS)
MAX_LISTED = 12


def check_dataset(
    parts: dict[str, Part],
    sizes: dict[str, int],
    length: int,
    fillers: set[int],
    config: Config,
    tallies: list[Tally],
) -> dict[str, list[Finding]]:
    """Return the findings by check. `fillers` are the ids of the padding and unknown tokens."""
    decoder = text_config(config)
    image_token = config.get("image_token_id", config.get("image_token_index"))
    findings = [*_shortfalls(parts, sizes, length, tallies), *_too_long(length, config)]
    for name, part in parts.items():
        if part.sequences:
            ids = np.concatenate(part.sequences)
            # An image is one placeholder token repeated many times, which would look like filler.
            text_ids = ids[ids != image_token] if part.illustrated else ids
            findings += _invalid_tokens(name, text_ids, fillers, decoder)
    for tally in tallies:
        findings += [*_rows_skipped(tally), *_fields_left_out(tally), *_media_left_out(tally)]
    return {"enough_real_tokens": findings, "no_overlap": list(_overlaps(parts))}


def _shortfalls(
    parts: dict[str, Part], sizes: dict[str, int], length: int, tallies: list[Tally]
) -> Iterator[Finding]:
    documents = sum(tally.rows_read - tally.skipped.total() for tally in tallies)
    for name, requested in sizes.items():
        found = len(parts[name].sequences)
        if found == requested:
            continue
        message = f"The data gives {found} of the {requested} sequences of {length} tokens needed."
        fix = "Give more text, or lower --samples or --length."
        if name == "held_out":
            message += " This part needs documents of its own."
            fix = "Give more documents, lower --samples or --length, or give --evaluation."
            if documents == 1 and not found and len(sizes) > 1:
                fix = "Split the text into several documents, or give --evaluation."
        if sharing := sum(tally.sharing_a_prefix for tally in tallies):
            message += f" {sharing:,} documents repeat a prefix, which counts as text only once."
        # Too few search or held-out sequences only make a score noisier, so that is a warning.
        fatal = name == "calibration" or not found
        yield rules.ENOUGH_TOKENS.finding("error" if fatal else "warning", name, message, fix)
        if fatal:
            return


def _too_long(length: int, config: Config) -> Iterator[Finding]:
    context = context_length(config)
    if context and length > context:
        message = f"Sequences of {length} tokens are longer than the model's context of {context}."
        yield rules.ENOUGH_TOKENS.warning("calibration", message, f"Lower --length to {context}.")


def _invalid_tokens(
    name: str, ids: np.ndarray, fillers: set[int], config: Config
) -> Iterator[Finding]:
    vocabulary = config.get("vocab_size")
    if vocabulary and ids.max() >= vocabulary:
        message = f"The text has token {ids.max()}, and the model has {vocabulary} embeddings."
        yield rules.ENOUGH_TOKENS.error(
            name, message, "Use the tokenizer that the model came with."
        )
    elif (share := np.isin(ids, list(fillers)).mean()) > MAX_FILLER_SHARE:
        message = f"{share:.0%} of the tokens are padding, or unknown to the tokenizer."
        yield rules.ENOUGH_TOKENS.error(
            name, message, "Give unpadded text that the model can read."
        )
    elif (share := np.bincount(ids).max() / len(ids)) > MAX_FILLER_SHARE:
        message = f"One token makes up {share:.0%} of the text."
        yield rules.ENOUGH_TOKENS.warning(
            name, message, "Give text like that which will be served."
        )


def _rows_skipped(tally: Tally) -> Iterator[Finding]:
    for reason, count in tally.skipped.items():
        if reason not in (EMPTY, DUPLICATE):
            yield rules.ENOUGH_TOKENS.warning(
                tally.source,
                f"Calibration skipped {count:,} of the {tally.rows_read:,} rows read, starting at "
                f"{tally.public_place(reason)}: {reason}.",
                "Correct those rows. `quant-pipeline data` says more about the first of them.",
            )


def _fields_left_out(tally: Tally) -> Iterator[Finding]:
    counts = {kind: f"{kind} ({count:,})" for kind, count in tally.left_out.most_common()}
    lost = [counts.pop(kind) for kind in [*counts] if kind.endswith((*SUBSTANTIAL, " messages"))]
    if lost:
        yield rules.ENOUGH_TOKENS.warning(
            tally.source,
            f"The model's chat template has no place for these, so calibration left them out: "
            f"{', '.join(lost)}.",
            "If you serve the model with a template that shows them, save it beside the weights.",
        )
    if others := [*counts.values()]:
        more = f", and {len(others) - MAX_LISTED:,} other kinds" if others[MAX_LISTED:] else ""
        message = f"These don't reach the tokens: {', '.join(others[:MAX_LISTED])}{more}."
        yield rules.ENOUGH_TOKENS.info(tally.source, message)


def _media_left_out(tally: Tally) -> Iterator[Finding]:
    if not tally.media:
        return
    reasons = "".join(
        f" In {count:,} of them, first at {tally.first[reason].position}, {reason}."
        for reason, count in tally.unusable.most_common(MAX_LISTED)
    )
    yield rules.ENOUGH_TOKENS.warning(
        tally.source,
        f"Calibration left out the {' and '.join(sorted(tally.media))} in "
        f"{tally.rows_without_media:,} of the {tally.rows_read:,} rows read, starting at "
        f"{tally.public_place(MEDIA)}, and used their text.{reasons}",
        "Correct any rows that are at fault. The reported quality doesn't cover what was left out.",
    )


def _overlaps(parts: dict[str, Part]) -> Iterator[Finding]:
    rows = {name: {row.tobytes() for row in part.sequences} for name, part in parts.items()}
    for first, second in combinations(parts, 2):
        shared = len(rows[first] & rows[second])
        if "held_out" in (first, second):
            shared = max(shared, len(parts[first].fingerprints & parts[second].fingerprints))
        if shared:
            yield rules.HELD_OUT_OVERLAP.error(
                second,
                f"{shared} of its documents are in the {first} part too, which flatters the score.",
                "Give --evaluation text that --calibration doesn't hold.",
            )
