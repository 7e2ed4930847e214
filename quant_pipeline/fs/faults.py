"""Turns transient disk and S3 errors into messages that say what to do."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from quant_pipeline.errors import Refusal, Unavailable


@contextmanager
def explain_storage_faults(place: object) -> Iterator[None]:
    """Raise `Unavailable` in place of a full-disk error or an S3 error."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        if _is_full_disk(error):
            raise Unavailable(
                f"The disk filled up while writing to {place}.",
                "Free some space (`quant-pipeline gc`) and run again; finished work is kept.",
            ) from error
        if _comes_from_s3(error):
            raise Unavailable(
                f"S3 failed while working on {place}: {str(error).rstrip('.')}.",
                "Check the bucket, AWS_ENDPOINT_URL and the AWS credentials, and run again.",
            ) from error
        raise


def _is_full_disk(error: Exception) -> bool:
    # safetensors raises its own error type, which has the system's message but no errno.
    code = getattr(error, "errno", None)
    return code in (errno.ENOSPC, errno.EDQUOT) or "No space left on device" in str(error)


def _comes_from_s3(error: BaseException | None) -> bool:
    # s3fs translates some of botocore's errors into plain OSErrors, and keeps them as the cause.
    if error is None:
        return False
    library = type(error).__module__.partition(".")[0]
    return library in ("botocore", "aiobotocore") or _comes_from_s3(error.__cause__)
