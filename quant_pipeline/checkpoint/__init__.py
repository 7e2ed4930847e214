"""Read a model's folder as it is stored: its config, safetensors headers and tensor names."""
