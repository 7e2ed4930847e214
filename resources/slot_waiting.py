"""Waiting for a slot in the pool without burning a core."""

from dagster._core.execution.plan.instance_concurrency_context import InstanceConcurrencyContext

POLL_SECONDS = 0.5


def sleep_between_claims() -> None:
    """Dagster 1.13 takes the least of zero and the time to its next try, so it never sleeps."""
    InstanceConcurrencyContext.interval_to_next_pending_claim_check = (  # type: ignore[method-assign]
        lambda self: POLL_SECONDS
    )
