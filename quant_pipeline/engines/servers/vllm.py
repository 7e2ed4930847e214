"""vLLM. Flags and fields are those of 0.35.0."""

from quant_pipeline.engines.servers.server import Launch, Post, Server
from quant_pipeline.request import Options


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
