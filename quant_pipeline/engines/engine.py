"""The table of supported engines, and the parsing of their names and versions."""

from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from quant_pipeline.engines import sglang, transformers, trtllm, vllm
from quant_pipeline.engines.contract import Contract
from quant_pipeline.engines.server import Server
from quant_pipeline.errors import Refusal
from quant_pipeline.schema.request import Options

# To add an engine, write a module that defines CONTRACT and SERVER, and list it here.
_ENGINES = (transformers, trtllm, vllm, sglang)
CONTRACTS: dict[str, Contract] = {engine.CONTRACT.name: engine.CONTRACT for engine in _ENGINES}
SERVERS: dict[str, Server] = {engine.CONTRACT.name: engine.SERVER for engine in _ENGINES}
_ALIASES = {"tensorrtllm": "trtllm", "tensorrt": "trtllm", "hf": "transformers"}


@dataclass(frozen=True)
class Engine:
    name: str
    # None means the version that the engine's contract was read from.
    version: str | None = None

    def __str__(self) -> str:
        return f"{self.name}@{self.version}" if self.version else self.name

    @property
    def contract(self) -> Contract:
        current = CONTRACTS[self.name]
        for limit, older in current.before.items():
            if self.version and Version(self.version) < Version(limit):
                return older
        return current

    @property
    def was_read(self) -> bool:
        """Whether the contract was read from this very version, ignoring a suffix like +cu130."""
        named = self.version or self.contract.version
        return Version(Version(named).public) == Version(self.contract.version)


def ignores_rotation(engine: Engine | str, options: Options) -> bool:
    """Return whether the options ask for a rotation that the stock engine would not apply."""
    return bool(options.rotate) and not SERVERS[parse_engine(engine).name].applies_rotations


def parse_engine(text: str | Engine) -> Engine:
    """Parse a name with an optional version, such as `TensorRT-LLM` or `trtllm@1.3.0rc15`."""
    if isinstance(text, Engine):
        return text
    typed, _, version = text.partition("@")
    name = typed.strip().lower().replace("-", "").replace("_", "")
    name = _ALIASES.get(name, name)
    if name not in CONTRACTS:
        raise Refusal(f"Unknown engine {typed!r}.", f"Choose from {', '.join(CONTRACTS)}.")
    try:
        return Engine(name, str(Version(version)) if version.strip() else None)
    except InvalidVersion:
        raise Refusal(
            f"{version!r} is not a version of {name}.",
            f"Write it like {name}@{CONTRACTS[name].version}.",
        ) from None
