"""Find where smoothing scales can be folded into a layer, and choose those scales."""
