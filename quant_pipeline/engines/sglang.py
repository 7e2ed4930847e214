"""SGLang: what it reads, and how it is served. Flags and fields are those of 1.0.1."""

from quant_pipeline.engines import matching
from quant_pipeline.engines.contract import COMPRESSED_TENSORS, MODELOPT, Contract, Rejects, Serves
from quant_pipeline.engines.server import Launch, Post, Server
from quant_pipeline.formats.scheme import (
    FP8,
    FP8_BLOCKS,
    FP8_ROWS,
    INT4_AWQ,
    MXFP4,
    MXFP8,
    NVFP4,
    W4A8_MXFP4,
)
from quant_pipeline.request import Options

CONFIG = "SGLang 1.0.1, srt/configs/model_config.py"
LAYERS = "SGLang 1.0.1, srt/layers/quantization/"

_NEVER = float("inf")
_NO_METHOD = Rejects("has no method for this algorithm of ModelOpt's layout", CONFIG)

CONTRACT = Contract(
    name="sglang",
    version="1.0.1",
    schemes={
        COMPRESSED_TENSORS: {
            FP8: Serves(LAYERS),
            FP8_ROWS: Serves(LAYERS),
            FP8_BLOCKS: Serves(LAYERS),
            NVFP4: Serves(LAYERS, lowest_gpu=10.0),
            INT4_AWQ: Serves(LAYERS, lowest_gpu=8.0),
            MXFP4: Serves(LAYERS, lowest_gpu=8.0, activations_from=_NEVER),
            MXFP8: Serves(LAYERS),
        },
        MODELOPT: {
            FP8: Serves(LAYERS, lowest_gpu=8.9),
            NVFP4: Serves(LAYERS, lowest_gpu=8.0, activations_from=10.0),
            INT4_AWQ: _NO_METHOD,
            W4A8_MXFP4: _NO_METHOD,
            MXFP8: Serves(LAYERS),
        },
    },
    mixes={
        COMPRESSED_TENSORS: lambda weights: True,
        # A mix without nvfp4 is sent to the unrelated w4afp8 loader.
        MODELOPT: lambda weights: NVFP4 in weights,
    },
    mixes_source=CONFIG,
    excludes={COMPRESSED_TENSORS: matching.exact_or_regex, MODELOPT: matching.wildcard_on_any_part},
    excludes_source=LAYERS,
    rotation=Rejects("never reads transform_config, so it would skip the rotation", LAYERS),
    cache=Serves(LAYERS),
    never_quantizes={COMPRESSED_TENSORS: ("head",)},
)


def serve(checkpoint: str, options: Options) -> list[str]:
    words = ["python3", "-m", "sglang.launch_server", "--model-path", checkpoint]
    if options.tp > 1:
        words += ["--tp-size", str(options.tp)]
    if options.kv_cache:
        words += ["--kv-cache-dtype", "fp8_e4m3"]
    if options.trust_remote_code:
        words += ["--trust-remote-code"]
    return words


def test_flags(launch: Launch) -> list[str]:
    return ["--context-length", str(launch.context), "--disable-radix-cache"]


def score_prompt(post: Post, model: str, tokens: list[int]) -> list[float]:
    body = {
        "input_ids": tokens,
        "sampling_params": {"max_new_tokens": 1, "temperature": 0},
        "return_logprob": True,
        "logprob_start_len": 0,
    }
    positions = post("/generate", body)["meta_info"]["input_token_logprobs"]
    return [log_probability for log_probability, _token, _text in positions[1:]]


SERVER = Server(package="sglang", serve=serve, test_flags=test_flags, score_prompt=score_prompt)
