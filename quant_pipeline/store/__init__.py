"""Immutable artifacts and published pointers."""
