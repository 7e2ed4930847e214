"""Reading and running a model, one decoder layer at a time."""
