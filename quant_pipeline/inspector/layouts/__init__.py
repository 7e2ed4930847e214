"""What a quantization config declares, read without the libraries that write it."""
