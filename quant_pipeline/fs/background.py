"""Read the next layer, or write the last one, in a thread beside the arithmetic."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self


class Background:
    """Runs one job at a time, so that no more than one job's data waits in memory.

    A job's error is raised by the next `submit` or `wait`, or at the end of the `with` block. A job
    must not use a GPU, because the thread has neither the caller's device nor its stream.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._job: Future[object] | None = None

    def submit(self, job: Callable[[], object]) -> None:
        """Wait for the previous job, and then start this one."""
        self.wait()
        self._job = self._thread.submit(job)

    def wait(self) -> None:
        job, self._job = self._job, None
        if job:
            job.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """Let the last job finish even after a failure, which keeps a finished layer's work."""
        self._thread.shutdown()
        if failure is None:
            self.wait()
