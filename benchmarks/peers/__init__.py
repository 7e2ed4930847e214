"""Scripts that each produce one benchmark row, in a separate process."""
