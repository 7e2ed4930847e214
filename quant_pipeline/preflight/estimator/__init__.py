"""Estimate a run's time and memory by running its real code on tensors without values."""
