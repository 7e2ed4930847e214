"""Normalize a model's name, however it was typed."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from quant_pipeline.errors import Refusal
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.fs.files import locate

HUB_URL = re.compile(r"(https?://)?(www\.)?(huggingface\.co|hf\.co)/", re.IGNORECASE)
HUB_ID = re.compile(r"(?!.*(\.\.|--))(\w([\w.-]{0,94}\w)?/)?\w([\w.-]{0,94}\w)?", re.ASCII)
ALIAS = re.compile(r"private-[0-9a-f]{12}")


def parse_model(text: str) -> tuple[str, str | None]:
    """Return a hub id, an absolute folder or an s3:// URL, and the revision if one was given."""
    text = text.strip()
    if match := HUB_URL.match(text):
        parts = [unquote(part) for part in urlsplit(text[match.end() :]).path.split("/") if part]
        has_revision = len(parts) > 3 and parts[2] in ("tree", "blob", "resolve", "commit")
        if parts[:1] in (["datasets"], ["spaces"]):
            raise Refusal("That address is not a model's page.", "Give organisation/name.")
        name, revision = "/".join(parts[:2]), parts[3] if has_revision else ""
    elif "://" in text or text.startswith(("/", "~", ".")) or (text and _is_folder(text)):
        return str(locate(text)), None
    else:
        name, _, revision = text.rstrip("/").partition("@")
    if not HUB_ID.fullmatch(name) or name.endswith(".git") or ".." in revision:
        raise Refusal(
            f"{text[:200]!r} is neither a folder nor a hub id.",
            "Give organisation/name[@revision], a folder or an s3:// URL.",
        )
    return name, revision or None


def _is_folder(text: str) -> bool:
    try:
        return Path(text).is_dir()
    except OSError:  # Too long to be a path.
        return False


def is_on_hub(name: str) -> bool:
    return not name.startswith(("/", "s3://"))


def short_name(text: str) -> str:
    """Shorten a path or URL to its last component, so that shared model cards don't reveal it."""
    private = text.startswith(("/", ".", "~")) or text.lower().startswith(("s3:", "file:"))
    return text.rstrip("/").rpartition("/")[2] if private else text


def alias(name: str) -> str:
    """Return a hash that replaces a private name in a release. Its owner can still recognise it."""
    return f"private-{value_digest(name)[:12]}"
