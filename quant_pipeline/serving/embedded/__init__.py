"""The embedded engine: transformers, in a process that has seen nothing of the pipeline."""
