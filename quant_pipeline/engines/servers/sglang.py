"""SGLang. Flags and fields are those of 1.0.1."""

from quant_pipeline.engines.servers.server import Launch, Post, Server
from quant_pipeline.request import Options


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
