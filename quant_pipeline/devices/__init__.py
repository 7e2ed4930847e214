"""The GPUs and the memory that a step may use."""
