"""Parse the value of `--output`: a folder, hf://org/name or s3://bucket/prefix."""

import re
from collections.abc import Collection

from quant_pipeline.errors import Refusal

HUB, S3 = "hf://", "s3://"
OUTPUT_FIX = "Give a folder, hf://ORG/NAME or s3://BUCKET/PREFIX."


def parse_output(text: str) -> str:
    """Validate and normalize `--output`. No message quotes the URL, which may hold a password."""
    text = text.strip()
    if not text:
        raise Refusal("--output is empty.", OUTPUT_FIX)
    for name in re.findall(r"\{([^{}/]*)\}", text):
        if name not in ("model", "format"):
            raise Refusal(f"--output has {{{name}}}.", "Only {model} and {format} are filled in.")
    # Accept "s3:/bucket" too, because pathlib collapses the two slashes.
    if not (url := re.fullmatch(r"(?is)(hf|s3|[a-z][a-z0-9+.-]+(?=:/)):/*(.*)", text)):
        return text
    scheme, parts = f"{url[1].lower()}://", [part for part in url[2].split("/") if part]
    if scheme not in (HUB, S3) or not parts or "@" in url[2] or ".." in parts:
        raise Refusal(f"--output can't be this {scheme} URL.", OUTPUT_FIX)
    if scheme == HUB and (len(parts) != 2 or parts[0] in ("datasets", "spaces")):
        raise Refusal("--output names no model repository.", "Write it as hf://ORG/NAME.")
    return scheme + "/".join(parts)


def refuse_shared_repository(text: str, formats: Collection[str]) -> None:
    if text.startswith(HUB) and len(formats) > 1 and "{format}" not in text:
        raise Refusal("A repository holds one format.", "Put {format} in its name.")


def output_for(text: str, model: str, format: str) -> str:
    """Return one release's destination, with `{model}` and `{format}` filled in.

    If a folder or S3 prefix has no `{format}`, each format gets a subfolder.
    """
    if "{format}" not in text and not text.startswith(HUB):
        text = f"{text.rstrip('/')}/{{format}}"
    values = {"model": model.rstrip("/").rpartition("/")[2], "format": format}
    return re.sub(r"\{(model|format)\}", lambda match: values[match[1]], text)
