"""vLLM."""

from quant_pipeline.engines.contracts import matching
from quant_pipeline.engines.contracts.contract import (
    COMPRESSED_TENSORS,
    MODELOPT,
    Contract,
    Rejects,
    Serves,
)

MO = "vLLM 0.35.0, model_executor/layers/quantization/modelopt.py"
CT = "vLLM 0.35.0, model_executor/layers/quantization/compressed_tensors/"

_UNLISTED = Rejects("does not list this algorithm among those of ModelOpt's layout", MO)
_UNLISTED_FORMATS = ("int4_awq", "mxfp4", "mxfp4_w4a4", "mxfp4_w4a16", "nvfp4_awq")
_MODELOPT_FORMATS = {
    "fp8": Serves(MO, lowest_gpu=8.0, activations_from=8.9),
    "fp8_rows": Serves(MO, lowest_gpu=8.0, activations_from=8.9),
    "fp8_blocks": Serves(MO, lowest_gpu=8.0),
    "nvfp4": Serves(MO, lowest_gpu=7.5, activations_from=10.0),
    "mxfp8": Serves(MO, lowest_gpu=8.0, activations_from=10.0),
}

CONTRACT = Contract(
    name="vllm",
    version="0.35.0",
    formats={
        COMPRESSED_TENSORS: {
            "fp8": Serves(CT, lowest_gpu=7.5, activations_from=8.9),
            "fp8_rows": Serves(CT, lowest_gpu=7.5, activations_from=8.9),
            "fp8_blocks": Serves(CT, lowest_gpu=7.5, activations_from=8.9),
            "nvfp4": Serves(CT, lowest_gpu=7.5, activations_from=10.0),
            "int4_awq": Serves(CT, lowest_gpu=7.5),
            "mxfp4": Serves(CT, lowest_gpu=8.0, activations_from=10.0),
            "mxfp8": Serves(CT, lowest_gpu=7.5, activations_from=10.0),
        },
        MODELOPT: _MODELOPT_FORMATS | dict.fromkeys(_UNLISTED_FORMATS, _UNLISTED),
    },
    mixes={
        COMPRESSED_TENSORS: lambda formats: True,
        # An unlisted algorithm in a mix is accepted, and its layer is built unquantized.
        MODELOPT: lambda formats: formats <= _MODELOPT_FORMATS.keys(),
    },
    mixes_source=f"{MO} and compressed_tensors/",
    excludes={COMPRESSED_TENSORS: matching.exact_or_regex, MODELOPT: matching.substring_or_glob},
    excludes_source=f"{MO} and compressed_tensors/utils.py",
    rotation=Serves(f"{CT}transform/"),
    cache=Serves("vLLM 0.35.0, model_executor/layers/quantization/kv_cache.py"),
    never_quantizes={COMPRESSED_TENSORS: ("head",)},
    rotates_with_bias=("nvfp4",),
    failing_dtypes={(MODELOPT, "mxfp8"): ("float16",)},
)
