"""A bundle from which a GPU machine with no network runs the pipeline and the GPU tests."""
