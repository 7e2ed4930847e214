"""The rule for deleting or replacing a file: quant-pipeline wrote it, and it is unchanged."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from quant_pipeline.fs import files
from quant_pipeline.fs.digests import file_digest
from quant_pipeline.fs.files import Location

# File managers create these in any folder that they show, so they don't count as a user's files.
LITTER = re.compile(r"(.*/)?(\.DS_Store|\._[^/]+|Thumbs\.db|desktop\.ini|\.directory)")


def is_litter(name: str) -> bool:
    return bool(LITTER.fullmatch(name))


def is_unchanged(path: Location, digest: str, verified_at: float = 0) -> bool:
    """Return whether `path` is a regular file with this SHA-256.

    S3 sets an object's modification time itself, so an object that is older than `verified_at` is
    trusted without a download. A local file's time can be set back, so its digest is compared.
    """
    if isinstance(path, Path):
        return path.is_file() and not path.is_symlink() and file_digest(path) == digest
    try:
        # S3 rounds this time down to the second.
        return files.file_state(path).modified + 1 <= verified_at or file_digest(path) == digest
    except FileNotFoundError:
        return False


def remove_files(folder: Location, names: Iterable[str]) -> None:
    """Remove these files in order, and then each folder that this leaves empty."""
    parents = {Path()}
    for name in names:
        parents.update(Path(name).parents)
        if isinstance(folder, Path):
            (folder / name).unlink(missing_ok=True)
        else:
            folder.fs.rm_file((folder / name).path)
    if isinstance(folder, Path):
        for parent in sorted(parents, reverse=True):
            with suppress(OSError):  # The folder is not empty.
                (folder / parent).rmdir()
