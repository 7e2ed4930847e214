"""vLLM: what it reads, and how it is served. Flags and fields are those of 0.35.0."""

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
    NVFP4_AWQ,
)
from quant_pipeline.request import Options

MO = "vLLM 0.35.0, model_executor/layers/quantization/modelopt.py"
CT = "vLLM 0.35.0, model_executor/layers/quantization/compressed_tensors/"

_UNLISTED = Rejects("does not list this algorithm among those of ModelOpt's layout", MO)
_UNLISTED_WEIGHTS = (INT4_AWQ, MXFP4, NVFP4_AWQ)
_MODELOPT_WEIGHTS = {
    FP8: Serves(MO, lowest_gpu=8.0, activations_from=8.9),
    FP8_ROWS: Serves(MO, lowest_gpu=8.0, activations_from=8.9),
    FP8_BLOCKS: Serves(MO, lowest_gpu=8.0),
    NVFP4: Serves(MO, lowest_gpu=7.5, activations_from=10.0),
    MXFP8: Serves(MO, lowest_gpu=8.0, activations_from=10.0),
}

CONTRACT = Contract(
    name="vllm",
    version="0.35.0",
    schemes={
        COMPRESSED_TENSORS: {
            FP8: Serves(CT, lowest_gpu=7.5, activations_from=8.9),
            FP8_ROWS: Serves(CT, lowest_gpu=7.5, activations_from=8.9),
            FP8_BLOCKS: Serves(CT, lowest_gpu=7.5, activations_from=8.9),
            NVFP4: Serves(CT, lowest_gpu=7.5, activations_from=10.0),
            INT4_AWQ: Serves(CT, lowest_gpu=7.5),
            MXFP4: Serves(CT, lowest_gpu=8.0, activations_from=10.0),
            MXFP8: Serves(CT, lowest_gpu=7.5, activations_from=10.0),
        },
        MODELOPT: _MODELOPT_WEIGHTS | dict.fromkeys(_UNLISTED_WEIGHTS, _UNLISTED),
    },
    mixes={
        COMPRESSED_TENSORS: lambda weights: True,
        # An unlisted algorithm in a mix is accepted, and its layer is built unquantized.
        MODELOPT: lambda weights: weights <= _MODELOPT_WEIGHTS.keys(),
    },
    mixes_source=f"{MO} and compressed_tensors/",
    excludes={COMPRESSED_TENSORS: matching.exact_or_regex, MODELOPT: matching.substring_or_glob},
    excludes_source=f"{MO} and compressed_tensors/utils.py",
    rotation=Serves(f"{CT}transform/"),
    cache=Serves("vLLM 0.35.0, model_executor/layers/quantization/kv_cache.py"),
    never_quantizes={COMPRESSED_TENSORS: ("head",)},
    rotates_with_bias=(NVFP4,),
    failing_dtypes={(MODELOPT, MXFP8): ("float16",)},
)


def serve(checkpoint: str, options: Options) -> list[str]:
    words = ["vllm", "serve", checkpoint]
    if options.tp > 1:
        words += ["--tensor-parallel-size", str(options.tp)]
    if options.kv_cache:
        words += ["--kv-cache-dtype", "fp8"]
    if options.trust_remote_code:
        words += ["--trust-remote-code"]
    return words


def test_flags(launch: Launch) -> list[str]:
    return [
        *("--max-model-len", str(launch.context)),
        *("--max-num-seqs", str(max(launch.options.concurrency))),
        *("--generation-config", "vllm"),
        "--no-enable-prefix-caching",
        # Without this, a quantized model that lacks a weight loads in silence.
        *("--model-loader-extra-config", '{"enable_weights_track": true}'),
    ]


def score_prompt(post: Post, model: str, tokens: list[int]) -> list[float]:
    body = {"model": model, "prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0}
    positions = post("/v1/completions", body)["choices"][0]["prompt_logprobs"]
    pairs = zip(tokens[1:], positions[1:], strict=True)
    return [candidates[str(token)]["logprob"] for token, candidates in pairs]


SERVER = Server(
    package="vllm",
    serve=serve,
    test_flags=test_flags,
    variables={"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"},
    applies_rotations=True,
    score_prompt=score_prompt,
)
