"""Unattended runs: the watch list, its models' latest revisions, and which runs are due."""
