"""The embedded engine: transformers, in a fresh process that shares no state with the pipeline."""
