"""TensorRT-LLM's PyTorch backend. The flags are spelled as both 1.2 and 1.3 accept them."""

import json
from pathlib import Path

from quant_pipeline.engines.servers.server import Launch, Server
from quant_pipeline.request import Options

# The share of free GPU memory that the cache takes. The default leaves none for prompts' logits.
CACHE_SHARE = 0.5


def serve(checkpoint: str, options: Options) -> list[str]:
    """An FP8 cache needs no flag: the engine reads it from hf_quant_config.json."""
    words = ["trtllm-serve", "serve", checkpoint, "--backend", "pytorch"]
    if options.tp > 1:
        words += ["--tp_size", str(options.tp)]
    if options.trust_remote_code:
        words += ["--trust_remote_code"]
    return words


def test_flags(launch: Launch) -> list[str]:
    return [
        *("--max_seq_len", str(launch.context)),
        *("--max_batch_size", str(max(launch.options.concurrency))),
        *("--kv_cache_free_gpu_memory_fraction", str(CACHE_SHARE)),
    ]


def probe(launch: Launch, prompts: list[list[int]]) -> list[str]:
    """The server has no prompt log probabilities, so a script asks the engine's `LLM` class.

    The script travels on the command line, so a container needs no further mount.
    """
    settings = {
        "model": launch.checkpoint,
        "tensor_parallel_size": launch.options.tp,
        "trust_remote_code": launch.options.trust_remote_code,
        "max_seq_len": launch.context,
    }
    job = {"settings": settings, "cache_share": CACHE_SHARE, "prompts": prompts}
    script = Path(__file__).with_name("trtllm_probe.py").read_text()
    return ["python3", "-c", script, json.dumps(job)]


SERVER = Server(
    package="tensorrt_llm",
    serve=serve,
    test_flags=test_flags,
    variables={"TRTLLM_NO_USAGE_STATS": "1", "TLLM_LOG_LEVEL": "WARNING"},
    probe=probe,
)
