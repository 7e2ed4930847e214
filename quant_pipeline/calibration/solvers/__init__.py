"""Quantize one weight matrix, given its Hessian: GPTQ and its variants."""
