"""SGLang."""

from quant_pipeline.engines.contracts import matching
from quant_pipeline.engines.contracts.contract import (
    COMPRESSED_TENSORS,
    MODELOPT,
    Contract,
    Rejects,
    Serves,
)

CONFIG = "SGLang 1.0.1, srt/configs/model_config.py"
LAYERS = "SGLang 1.0.1, srt/layers/quantization/"

_NEVER = float("inf")
_NO_METHOD = Rejects("has no method for this algorithm of ModelOpt's layout", CONFIG)

CONTRACT = Contract(
    name="sglang",
    version="1.0.1",
    formats={
        COMPRESSED_TENSORS: {
            "fp8": Serves(LAYERS),
            "fp8_rows": Serves(LAYERS),
            "fp8_blocks": Serves(LAYERS),
            "nvfp4": Serves(LAYERS, lowest_gpu=10.0),
            "int4_awq": Serves(LAYERS, lowest_gpu=8.0),
            "mxfp4": Serves(LAYERS, lowest_gpu=8.0, activations_from=_NEVER),
            "mxfp8": Serves(LAYERS),
        },
        MODELOPT: {
            "fp8": Serves(LAYERS, lowest_gpu=8.9),
            "nvfp4": Serves(LAYERS, lowest_gpu=8.0, activations_from=10.0),
            "int4_awq": _NO_METHOD,
            "mxfp4": _NO_METHOD,
            "mxfp8": Serves(LAYERS),
        },
    },
    mixes={
        COMPRESSED_TENSORS: lambda formats: True,
        # A mix without nvfp4 is sent to the unrelated w4afp8 loader.
        MODELOPT: lambda formats: "nvfp4" in formats,
    },
    mixes_source=CONFIG,
    excludes={COMPRESSED_TENSORS: matching.exact_or_regex, MODELOPT: matching.wildcard_on_any_part},
    excludes_source=LAYERS,
    rotation=Rejects("never reads transform_config, so it would skip the rotation", LAYERS),
    cache=Serves(LAYERS),
    never_quantizes={COMPRESSED_TENSORS: ("head",)},
)
