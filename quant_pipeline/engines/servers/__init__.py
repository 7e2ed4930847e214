"""How each engine is served. A new engine is one file here and one line in this table."""

from quant_pipeline.engines.servers import sglang, transformers, trtllm, vllm
from quant_pipeline.engines.servers.server import Server

SERVERS: dict[str, Server] = {
    "transformers": transformers.SERVER,
    "trtllm": trtllm.SERVER,
    "vllm": vllm.SERVER,
    "sglang": sglang.SERVER,
}
