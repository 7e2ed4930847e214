"""The rules that a checkpoint must meet, shared by the asset checks and `quant-pipeline check`.

layouts/  parses each kind of quantization config, and says which tensors it implies
files/    checks that need only headers, small files and scales, and therefore no torch
numbers/  an independent dequantizer, and the checks that run the model with it
"""
