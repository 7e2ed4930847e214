"""A check that crashes has not passed, and must not take the other checks with it."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

from quant_pipeline.errors import Refusal
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding

logger = logging.getLogger(__name__)


def guarded(check: Callable[..., Iterable[Finding]], *arguments: Any) -> list[Finding]:
    """The check's findings. If it raises, they are those that it had made by then, and an error.

    Unreadable input and a failing machine say nothing of the checkpoint, so they are raised.
    """
    findings: list[Finding] = []
    try:
        findings.extend(check(*arguments))
    except (Refusal, OSError, MemoryError):
        raise
    except Exception as error:
        name = check.__name__.strip("_")
        logger.debug("%s crashed.", name, exc_info=True)
        findings.append(
            rules.UNEXPECTED_ERROR.error(
                name,
                f"This check crashed, so it has not passed. {type(error).__name__}: "
                f"{' '.join(str(error).split())[:300]}",
                "Mend any other error first. If this one remains, report it with config.json.",
            )
        )
    return findings
