"""Detects the pointer files that a clone made without Git LFS has in place of large files."""

from quant_pipeline.errors import Refusal

POINTER_START = b"version https://git-lfs"


def refuse_lfs_pointer(name: object, head: bytes) -> None:
    if head.startswith(POINTER_START):
        raise Refusal(f"{name} is only a Git LFS pointer.", "Run `git lfs pull` in its folder.")
