"""Quantize open language models, and publish only checkpoints that pass their checks."""
