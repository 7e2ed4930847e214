"""Quantize open language models, and publish only what is proven to load."""
