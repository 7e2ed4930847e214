"""The rules that a checkpoint must meet."""
