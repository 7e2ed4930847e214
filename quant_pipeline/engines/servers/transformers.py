"""`transformers serve` (5.23.0). It takes text only, and returns no log probabilities."""

from quant_pipeline.engines.servers.server import Launch, Server
from quant_pipeline.request import Options


def serve(checkpoint: str, options: Options) -> list[str]:
    trust = ["--trust-remote-code"] if options.trust_remote_code else []
    return ["transformers", "serve", checkpoint, *trust]


def test_flags(launch: Launch) -> list[str]:
    # The runner leaves only the leased GPUs visible, so "auto" means those.
    return ["--device", "cpu" if launch.device == "cpu" else "auto"]


SERVER = Server(
    package="transformers",
    serve=serve,
    test_flags=test_flags,
    variables={"HF_HUB_DISABLE_UPDATE_CHECK": "1", "TQDM_DISABLE": "1"},
    stream_fields={},
)
