"""What `--output` may say: a folder, hf://org/name or s3://bucket/prefix, with placeholders."""

import re
from collections.abc import Collection

from quant_pipeline.errors import Refusal

HUB, S3 = "hf://", "s3://"
KINDS = "Give a folder, hf://ORG/NAME or s3://BUCKET/PREFIX."


def parse_output(text: str) -> str:
    """One spelling. No message quotes a URL, which may hold a password."""
    text = text.strip()
    if not text:
        raise Refusal("--output is empty.", KINDS)
    for name in re.findall(r"\{([^{}/]*)\}", text):
        if name not in ("model", "format"):
            raise Refusal(f"--output has {{{name}}}.", "Only {model} and {format} are filled in.")
    # A Path makes "s3:/bucket" of "s3://bucket".
    if not (url := re.fullmatch(r"(?is)(hf|s3|[a-z][a-z0-9+.-]+(?=:/)):/*(.*)", text)):
        return text
    scheme, steps = f"{url[1].lower()}://", [step for step in url[2].split("/") if step]
    if scheme not in (HUB, S3) or not steps or "@" in url[2] or ".." in steps:
        raise Refusal(f"--output can't be this {scheme} URL.", KINDS)
    if scheme == HUB and (len(steps) != 2 or steps[0] in ("datasets", "spaces")):
        raise Refusal("--output names no model repository.", "Write it as hf://ORG/NAME.")
    return scheme + "/".join(steps)


def refuse_shared_repository(text: str, formats: Collection[str]) -> None:
    if text.startswith(HUB) and len(formats) > 1 and "{format}" not in text:
        raise Refusal("A repository holds one format.", "Put {format} in its name.")


def output_for(text: str, model: str, format: str) -> str:
    """Where one release goes. Without {format}, a folder or a prefix gets a folder for each."""
    if "{format}" not in text and not text.startswith(HUB):
        text = f"{text.rstrip('/')}/{{format}}"
    values = {"model": model.rstrip("/").rpartition("/")[2], "format": format}
    return re.sub(r"\{(model|format)\}", lambda found: values[found[1]], text)
