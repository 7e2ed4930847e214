"""A model's folder as it lies on disk: its config, headers and tensor names."""
