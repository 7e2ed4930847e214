"""Unattended runs: what is watched, what has changed, and what a release must pass."""
