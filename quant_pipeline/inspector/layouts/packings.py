"""What a compressed-tensors config can't mean, even in a scheme that the rules don't know."""

from quant_pipeline.checkpoint.config import Config

# The weights that each `format` can hold, from `can_compress` of the library's compressors.
# NVFP4 and the MX formats have no zero point.
_HOLDS: dict[str | None, Config] = {
    "float-quantized": {"type": "float", "num_bits": 8},
    "pack-quantized": {"type": "int"},
    "nvfp4-pack-quantized": {"type": "float", "num_bits": 4, "group_size": 16, "symmetric": True},
    "mxfp4-pack-quantized": {"type": "float", "num_bits": 4, "group_size": 32, "symmetric": True},
    "mxfp8-quantized": {"type": "float", "num_bits": 8, "group_size": 32, "symmetric": True},
}
_DEFAULTS = {"type": "int", "num_bits": 8, "symmetric": True}
_FLOAT_BITS = (4, 6, 8, 16)


def impossibility(group: Config, packing: str | None) -> str | None:
    weights, inputs = (_DEFAULTS | (group.get(k) or {}) for k in ("weights", "input_activations"))
    for key, needed in _HOLDS.get(packing, {}).items():
        if weights.get(key) != needed:
            return f"Its weights' {key} is {weights.get(key)}, but {packing} needs {needed}."
    if packing in _HOLDS and weights.get("dynamic"):
        return f"Its weights are dynamic, but {packing} codes mean nothing without stored scales."
    if inputs["type"] == "float" and inputs["num_bits"] not in _FLOAT_BITS:
        return f"Its inputs are floats of {inputs['num_bits']} bits, and there is no such type."
    return None
