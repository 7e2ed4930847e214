"""The rules that a checkpoint must meet, shared by the asset checks and `quant-pipeline check`.

layouts/  what a quantization config declares, and the tensors that this implies
files/    rules that need only headers, small files and scales, and so no torch
numbers/  the independent reader, and the rules that compute with it
"""
