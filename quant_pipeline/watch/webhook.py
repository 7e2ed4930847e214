"""Posts publications and failures to a webhook, such as a team's chat."""

import html
import json
import os
from http.client import HTTPException
from typing import Any
from urllib.request import Request, urlopen

from quant_pipeline.errors import Unavailable
from quant_pipeline.store.releases import Release

# A webhook's URL is a secret. It is read from the environment, never put in a message, and sent
# with urllib, which doesn't log its requests.
VARIABLE = "QUANT_PIPELINE_WEBHOOK"
HEADERS = {"Content-Type": "application/json", "User-Agent": "quant-pipeline"}
TIMEOUT_SECONDS = 10


def is_configured() -> bool:
    return bool(os.environ.get(VARIABLE))


def release_event(event: str, release: Release) -> dict[str, Any]:
    return {
        "event": event,
        "message": ", ".join(release.checkpoints.values()),
        **{name: getattr(release, name) for name in ("model", "format", "revision", "checkpoints")},
        **{name: release.facts[name] for name in ("bits", "kl", "engines")},
    }


def post(event: dict[str, Any]) -> None:
    """Send `event`, with a `text` field for the chat services that show only that."""
    subject = event["model"] or "quant-pipeline"
    if format := event.get("format"):
        subject += f" ({format})"
    summary = f"{subject} {event['event']}: {event['message']}"
    # The text is escaped, or Slack would treat <!channel> in it as a mention of everyone.
    body = json.dumps({"text": html.escape(summary, quote=False), **event}).encode()
    try:
        urlopen(Request(os.environ[VARIABLE], body, HEADERS), timeout=TIMEOUT_SECONDS).close()
    except (OSError, HTTPException, ValueError) as error:
        reason = getattr(error, "code", type(error).__name__)
        raise Unavailable(f"The webhook failed ({reason}).", f"Check {VARIABLE}.") from None
