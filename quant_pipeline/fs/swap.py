"""Atomic replacement of a local folder, and a lock that lets one process at a time do it."""

import ctypes
import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Linux's AT_FDCWD, and the flag that is RENAME_EXCHANGE on Linux and RENAME_SWAP on macOS.
CURRENT_FOLDER, EXCHANGE = -100, 2


@contextmanager
def exclusive(lock: Path) -> Iterator[None]:
    """Hold a lock that is released if the process dies. Unlike `FileLock`, it leaves no file."""
    while True:
        with lock.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not _is_at(lock, file.fileno()):
                continue  # The previous holder removed the file that we were waiting on.
            try:
                yield
            finally:
                lock.unlink(missing_ok=True)
            return


def _is_at(path: Path, descriptor: int) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    return False


def swap_in(draft: Path, target: Path, aside: Path) -> None:
    """Rename `draft` to `target`. The previous folder ends up at `draft` or at `aside`.

    File systems that can't exchange two folders, such as NFS, need two renames. If the process is
    killed between them, the previous folder stays at `aside` until `undo_half_swap` restores it.
    """
    if target.exists():
        if _exchange(draft, target):
            return
        target.rename(aside)
    draft.rename(target)


def undo_half_swap(target: Path, aside: Path) -> None:
    if aside.exists() and not target.exists():
        aside.rename(target)


def _exchange(draft: Path, target: Path) -> bool:
    """Swap two paths in one system call. Return False if the file system can't."""
    library, first, second = ctypes.CDLL(None), bytes(draft), bytes(target)
    if sys.platform == "darwin":
        return bool(library.renamex_np(first, second, EXCHANGE) == 0)
    rename = getattr(library, "renameat2", None)
    return bool(rename and rename(CURRENT_FOLDER, first, CURRENT_FOLDER, second, EXCHANGE) == 0)
