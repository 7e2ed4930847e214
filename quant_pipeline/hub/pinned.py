"""Check that a local source, which is read in place, stays at the revision that a run pinned.

Sources on the hub and on S3 need no such check: they are read from our own copy, which was verified
as it arrived.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from quant_pipeline.checkpoint.file_names import is_card_or_licence
from quant_pipeline.checkpoint.source_files import local_files
from quant_pipeline.errors import Refusal, SourceChanged
from quant_pipeline.fs.files import file_state
from quant_pipeline.hub.fetch import ModelRef


@contextmanager
def unchanged(ref: ModelRef, resolve: Callable[[str], ModelRef]) -> Iterator[None]:
    """Raise `SourceChanged` unless the folder holds the pinned revision throughout the block.

    File stamps are compared too, because a digest would miss a file that was overwritten and then
    restored.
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
        # Check after a failure too, because a half-written source file is then the likely cause.
        if _stamps(Path(ref.name)) != before:
            raise SourceChanged(ref.name)


def _stamps(folder: Path) -> dict[str, str] | None:
    try:
        names = [name for name in local_files(folder).all if not is_card_or_licence(name)]
        return {name: file_state(folder / name).stamp for name in names}
    except (Refusal, FileNotFoundError):
        return None
