"""Delivers a release to its `--output`, where a partial copy never becomes the current one."""
