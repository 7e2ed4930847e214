"""The GPU benchmark. It needs only torch, transformers, safetensors and Triton, and no network."""
