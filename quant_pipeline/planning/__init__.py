"""Work out from a model's config what a request means: the quantization spec and its bits."""
