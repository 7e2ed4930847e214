"""An independent reader of quantized weights, and the checks that compute with them."""
