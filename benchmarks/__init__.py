"""Measure accuracy, time and memory side by side with other quantizers. `make bench` runs it."""
