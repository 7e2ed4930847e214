"""A model's structure, and the reading of its source weights."""
