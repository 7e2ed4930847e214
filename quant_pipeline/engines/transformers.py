"""The contract of transformers with compressed-tensors, and its `transformers serve` command."""

from quant_pipeline.checkpoint.integer_config import AWQ, GPTQ
from quant_pipeline.engines import matching
from quant_pipeline.engines.architectures import any_model
from quant_pipeline.engines.contract import (
    COMPRESSED_TENSORS,
    MODELOPT,
    PLAIN_FP8,
    Contract,
    MixLimit,
    Rejects,
    Serves,
    experts_in,
    has_zero_points,
    no_group_act_order,
    only_methods,
)
from quant_pipeline.engines.mix import weights_of
from quant_pipeline.engines.server import Launch, Server
from quant_pipeline.formats.scheme import (
    FP8,
    FP8_BLOCKS,
    FP8_INV,
    FP8_ROWS,
    INT4_AWQ,
    INT4_BYTES,
    INT8_BYTES,
    INT8_PACKED,
    MXFP4,
    MXFP8,
    NVFP4,
)

QUANTIZER = "transformers 5.23.0, quantizers/quantizer_compressed_tensors.py"
EXPERTS = "transformers 5.23.0, integrations/compressed_tensors.py"
MATCH = "compressed-tensors 0.21.0, utils/match.py"
PLAIN = "transformers 5.23.0, integrations/finegrained_fp8.py"

# `modelopt` is listed although transformers can't load it, so that each of its schemes is rejected
# below with a more specific reason.
_METHODS = """
    compressed-tensors modelopt fp8 fbgemm_fp8 mxfp8 mxfp4 nvfp4 fp_quant fouroversix awq gptq
    auto-round bitsandbytes bitsandbytes_4bit bitsandbytes_8bit aqlm quanto quark eetq higgs hqq
    torchao bitnet vptq spqr gguf metal sinq gemma
"""
_WEIGHTS = (FP8, FP8_ROWS, FP8_BLOCKS, NVFP4, INT4_AWQ, INT4_BYTES, MXFP4, MXFP8)
_INT8 = (INT8_PACKED, INT8_BYTES)
_THROUGH_A_PACKAGE = Serves(
    "transformers 5.23.0, quantizers/quantizer_gptq.py, quantizer_awq.py and "
    "quantizer_auto_round.py",
    doubt="loads this layout only through gptqmodel or auto-round, whose limits are not checked",
)
_NO_LOADER = Rejects(
    "has no loader for ModelOpt's layout: it runs 8-bit weights with their scales discarded, "
    "and fails on the shapes of 4-bit ones",
    "transformers 5.23.0, quantizers/auto.py",
)

CONTRACT = Contract(
    name="transformers",
    version="5.23.0",
    # transformers replaces linear layers in the same way for every architecture.
    studied=any_model,
    schemes={
        COMPRESSED_TENSORS: dict.fromkeys((*_WEIGHTS, *_INT8), Serves(QUANTIZER)),
        MODELOPT: dict.fromkeys(_WEIGHTS, _NO_LOADER),
    },
    foreign_schemes={
        **dict.fromkeys((GPTQ, AWQ), dict.fromkeys((INT4_AWQ, INT8_PACKED), _THROUGH_A_PACKAGE)),
        PLAIN_FP8: {
            FP8: Rejects("looks for this layout's scales only as weight_scale_inv", PLAIN),
            FP8_INV: Serves(PLAIN, activations_from=8.9),
            FP8_BLOCKS: Serves(PLAIN, activations_from=8.9),
        },
    },
    config_limits=(
        only_methods(_METHODS, "transformers 5.23.0, quantizers/auto.py"),
        no_group_act_order("compressed-tensors 0.21.0, quantization/quant_args.py"),
    ),
    # See `PreTrainedModel.tie_weights`.
    unties_a_stored_head=True,
    mixes=dict.fromkeys((COMPRESSED_TENSORS, GPTQ), lambda weights: True),
    mixes_source=QUANTIZER,
    excludes={
        COMPRESSED_TENSORS: matching.exact_or_regex,
        **dict.fromkeys((PLAIN_FP8, GPTQ, AWQ), matching.regex_prefix_or_suffix),
    },
    excludes_source=f"{MATCH}; transformers 5.23.0, quantizers/quantizers_utils.py",
    # A plain `from_pretrained` ignores `transform_config`. The load test applies the rotation
    # itself after loading, so the verdict for a rotated checkpoint is at best `contract`.
    rotation=Serves("compressed-tensors 0.21.0, transform/apply.py"),
    kv_cache=Serves("compressed-tensors 0.21.0, modeling/kvcache.py"),
    fuses=False,
    shards=False,
    # Routers are custom modules rather than nn.Linear, so they are never quantized.
    never_quantizes={COMPRESSED_TENSORS: ("router",), PLAIN_FP8: ("router",)},
    # These weights are dequantized to bfloat16, whatever the dtype of the rest of the model.
    failing_dtypes={
        (COMPRESSED_TENSORS, weights): ("float16", "float32") for weights in (NVFP4, MXFP4, MXFP8)
    },
    int4_groups=(),
    mix_limits=(
        MixLimit(
            experts_in(NVFP4),
            "drops the global scale of nvfp4 experts, and runs them without a warning",
            EXPERTS,
        ),
        MixLimit(
            experts_in(MXFP8),
            "mistakes the block scales of mxfp8 experts for fp8 scales, and fails to load them",
            EXPERTS,
        ),
        MixLimit(
            experts_in(FP8_BLOCKS),
            "multiplies fp8 experts by their block scales without expanding the scales to the "
            "weight's shape, and fails",
            EXPERTS,
            layouts=(COMPRESSED_TENSORS,),
        ),
        MixLimit(
            lambda mix: any(map(has_zero_points, mix.experts)),
            "never reads the zero points of experts, and fails to load asymmetric ones",
            EXPERTS,
        ),
        MixLimit(
            lambda mix: bool({INT4_BYTES, INT8_BYTES} & weights_of(mix.experts)),
            "dequantizes integer experts only if they are packed",
            EXPERTS,
        ),
        MixLimit(
            lambda mix: len(weights_of(mix.experts)) > 1,
            "dequantizes the experts of every layer with one scheme, so it cannot mix their "
            "formats",
            EXPERTS,
        ),
        MixLimit(
            lambda mix: None in mix.experts and weights_of(mix.schemes) <= {NVFP4, INT4_AWQ, MXFP4},
            "fails to load unquantized experts beside a packed format",
            EXPERTS,
        ),
    ),
)


def serve(launch: Launch) -> list[str]:
    trust = ["--trust-remote-code"] if launch.options.trust_remote_code else []
    more = launch.deployment.engine_words(CONTRACT.name)
    return ["transformers", "serve", launch.checkpoint, *trust, *more]


# This server accepts only text, not token ids, and returns no log probabilities.
SERVER = Server(
    package="transformers",
    serve=serve,
    variables={"HF_HUB_DISABLE_UPDATE_CHECK": "1", "TQDM_DISABLE": "1"},
    stream_fields={},
)
