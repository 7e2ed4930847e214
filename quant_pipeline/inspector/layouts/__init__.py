"""Parse each layout's quantization config, without using the libraries that write it."""
