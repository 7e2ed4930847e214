"""Hold a source that is read in place to the revision that a run pinned.

Sources on the hub and on S3 are read from a copy of our own, which was checked as it arrived.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from quant_pipeline.checkpoint.source_files import is_paperwork, local_files
from quant_pipeline.errors import Refusal, SourceChanged
from quant_pipeline.fs.files import file_state
from quant_pipeline.hub.fetch import ModelRef


@contextmanager
def unchanged(ref: ModelRef, resolve: Callable[[str], ModelRef]) -> Iterator[None]:
    """Raises unless the folder holds that revision for the whole of the block.

    A digest can't tell of a file that was overwritten and then restored. Its stamp can.
    """
    if not ref.name.startswith("/"):
        yield
        return
    before = _stamps(Path(ref.name))
    if before is None or resolve(ref.name) != ref:
        raise SourceChanged(ref.name)
    try:
        yield
    finally:
        # Also after a failure, for which a half-written file is the likelier cause.
        if _stamps(Path(ref.name)) != before:
            raise SourceChanged(ref.name)


def _stamps(folder: Path) -> dict[str, str] | None:
    try:
        names = [name for name in local_files(folder).all if not is_paperwork(name)]
        return {name: file_state(folder / name).stamp for name in names}
    except (Refusal, FileNotFoundError):
        return None
