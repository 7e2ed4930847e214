"""Turn a crash in one check into an error finding, so that the other checks still run."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

from quant_pipeline.devices.faults import describe, is_out_of_memory
from quant_pipeline.errors import Refusal
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding

logger = logging.getLogger(__name__)


def guarded(check: Callable[..., Iterable[Finding]], *arguments: Any) -> list[Finding]:
    """Run a check and return its findings. If it crashes, add an error to those made so far.

    Refusals, I/O errors and lack of memory are re-raised, because they say nothing about the
    checkpoint's quality.
    """
    findings: list[Finding] = []
    try:
        findings.extend(check(*arguments))
    except (Refusal, OSError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, RuntimeError) and is_out_of_memory(describe(error)):
            raise
        name = check.__name__.strip("_")
        logger.debug("%s crashed.", name, exc_info=True)
        findings.append(
            rules.UNEXPECTED_ERROR.error(
                name,
                f"This check crashed, so it has not passed. {type(error).__name__}: "
                f"{' '.join(str(error).split())[:300]}",
                "Fix any other error first. If this one remains, report it with config.json.",
            )
        )
    return findings
