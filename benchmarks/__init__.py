"""Accuracy, time and memory, side by side with other quantizers. Run by `make bench`."""
