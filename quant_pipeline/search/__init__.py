"""Choosing a format for each fused group."""
