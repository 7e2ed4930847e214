"""vLLM: what it reads, and how it is served. Flags and fields are those of 0.35.0."""

from quant_pipeline.engines import matching
from quant_pipeline.engines.contract import COMPRESSED_TENSORS, MODELOPT, Contract, Rejects, Serves
from quant_pipeline.engines.server import Launch, Post, Server
from quant_pipeline.request import Options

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
