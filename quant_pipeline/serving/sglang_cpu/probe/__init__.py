"""The loader probe: SGLang's own code parses a checkpoint's config, builds the model and loads it.

SGLang is told that it has a GPU, so it takes every branch that it would take there. No kernel runs,
and that includes the repacking which follows the load.
"""
