"""Compare the checkpoint with the original on lm-eval tasks and on the length of its answers."""
