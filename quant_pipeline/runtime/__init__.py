"""Run a model one decoder layer at a time, on one rank or several."""
