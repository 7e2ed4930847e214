"""Check that the checkpoint keeps the source's tokenizer, chat template and processor."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from quant_pipeline.checkpoint.config import text_config
from quant_pipeline.checkpoint.files import read_object
from quant_pipeline.checkpoint.local_paths import without_local_paths
from quant_pipeline.errors import Refusal
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding, Severity

RULE = rules.TOKENIZER_KEPT
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", "tiktoken.model")
TOKENIZER_FILES = (
    *VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
GENERATION = "generation_config.json"
PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json")

_TEXT = "  Naïve   café, 3.14159 and 東京 🙂\n\tdef f(x): return x**2  # DONE"
_CONVERSATION = [
    {"role": "user", "content": _TEXT},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "Go on."},
]


def check_tokenizer(folder: Path) -> Iterator[Finding]:
    if not any((folder / name).is_file() for name in VOCABULARIES):
        yield RULE.warning(
            "tokenizer.json", "There is no tokenizer, so a server needs to be given one."
        )
    if limit := _truncation(folder):
        yield RULE.warning(
            "tokenizer.json", f"The tokenizer was saved with truncation on, at {limit} tokens."
        )


def compare_tokenizers(folder: Path, source: Path) -> Iterator[Finding]:
    if (limit := _truncation(folder)) and limit != _truncation(source):
        yield RULE.error(
            "tokenizer.json", f"The tokenizer truncates at {limit} tokens, unlike the source's."
        )
    for name in (*PROCESSOR_FILES, "processor_config.json", GENERATION):
        if (source / name).is_file():
            yield from _compare_settings(folder, source, name)
    yield from _compare_stops(folder, source)
    changed = [name for name in TOKENIZER_FILES if _content(folder, name) != _content(source, name)]
    if not changed:
        return
    # Saving a tokenizer rewrites these files, which is harmless if it still behaves the same.
    expected, actual = _probe(source), _probe(folder)
    if expected is None:
        yield RULE.unchecked(
            changed[0], "This file differs from the source's, whose tokenizer can't be loaded."
        )
    elif actual is None:
        yield RULE.error(
            changed[0], "This file is missing or altered, and no tokenizer can be loaded."
        )
    else:
        for aspect in (aspect for aspect in expected if expected[aspect] != actual[aspect]):
            yield RULE.error(", ".join(changed), f"The {aspect} differs from the source's.")


def _compare_settings(folder: Path, source: Path, name: str) -> Iterator[Finding]:
    is_processor = "processor" in name
    if not (folder / name).is_file():
        # transformers 5 saves the parts of a processor inside one file.
        merged = name in PROCESSOR_FILES and (folder / "processor_config.json").is_file()
        severity: Severity = "error" if is_processor and not merged else "warning"
        yield RULE.finding(severity, name, "The source has this file, but the checkpoint does not.")
        return
    before, after = _settings(source, name), _settings(folder, name)
    for key in sorted(before.keys() & after.keys() - {"transformers_version"}):
        if before[key] != after[key]:
            # Class names change between transformers versions, but a processor's numbers must not.
            severity = "error" if is_processor and not isinstance(before[key], str) else "warning"
            message = f"The value is {after[key]}, but in the source it is {before[key]}."
            yield RULE.finding(severity, f"{name}: {key}", message)


def _compare_stops(folder: Path, source: Path) -> Iterator[Finding]:
    """Report lost stop tokens and stop strings, without which a model runs on past its turn."""
    # Loaders fall back to config.json only if there is no generation_config.json.
    before = GENERATION if (source / GENERATION).is_file() else "config.json"
    after = GENERATION if (folder / GENERATION).is_file() else before
    if lost := sorted(_stops(source / before) - _stops(folder / after)):
        message = f"The source stops generating at {', '.join(lost)}, but the checkpoint does not."
        yield RULE.error(
            after, message, f"Restore eos_token_id and stop_strings from the source's {before}."
        )


def _stops(file: Path) -> set[str]:
    settings = read_object(file) if file.is_file() else {}
    values = [
        text_config(settings).get("eos_token_id"),
        settings.get("eos_token_id"),
        settings.get("stop_strings"),
    ]
    listed = (value if isinstance(value, list) else [value] for value in values)
    return {repr(stop) for stops in listed for stop in stops if stop is not None}


def _truncation(folder: Path) -> int | None:
    """Return the truncation length that calibration may have left in tokenizer.json, or None."""
    file = folder / "tokenizer.json"
    truncation = read_object(file).get("truncation") if file.is_file() else None
    return truncation.get("max_length") if isinstance(truncation, dict) else None


def _settings(folder: Path, name: str) -> dict[str, Any]:
    """Read a settings file without its local paths, which a checkpoint need not keep."""
    return without_local_paths(read_object(folder / name), name, ())


def _content(folder: Path, name: str) -> Any:
    if not (folder / name).is_file():
        return None
    if name == "tokenizer_config.json":
        with suppress(Refusal):  # A damaged file is compared by its bytes.
            return _settings(folder, name)
    return (folder / name).read_bytes()


def _probe(folder: Path) -> dict[str, Any] | None:
    """Load the tokenizer and record how it behaves, or return None if it can't be loaded."""
    from transformers import AutoTokenizer

    if not any((folder / name).is_file() for name in VOCABULARIES):
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # Tokenizers raise plain Exceptions.
        return None
    try:
        chat = tokenizer.apply_chat_template(
            _CONVERSATION, add_generation_prompt=True, tokenize=False
        )
    except Exception:  # There is no template, or it rejects this conversation.
        chat = None
    return {
        "vocabulary": tokenizer.get_vocab(),
        "encoding of a probe text": tokenizer.encode(_TEXT),
        "end token": tokenizer.eos_token,
        "chat template": chat,
    }
