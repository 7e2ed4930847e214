"""What the contracts can't vouch for. `check`, `plan` and a run's verdict all say it."""

from collections.abc import Iterator

from quant_pipeline import rules
from quant_pipeline.checkpoint.config import Config
from quant_pipeline.engines.architectures import architecture
from quant_pipeline.engines.contract import Serves
from quant_pipeline.engines.engine import Engine
from quant_pipeline.findings import Finding

LOAD_TEST_IT = "Load-test it on your release before you rely on it."


def unread_rules(engine: Engine, config: Config) -> Iterator[Finding]:
    if not engine.was_read:
        yield rules.ENGINE_FORMAT.unchecked(
            str(engine),
            f"The rules of {engine} were not read. Those of {engine.contract.version} were "
            "applied, and this release may reject or misread what that one serves.",
            LOAD_TEST_IT,
        )
    if not engine.contract.studied(config):
        yield rules.ENGINE_ARCHITECTURE.unchecked(
            architecture(config),
            f"How {engine} loads the architecture {architecture(config)} was not read, so it "
            "may fuse, rename or leave unquantized other layers than the rules expect.",
            LOAD_TEST_IT,
        )


def cache_doubts(engine: Engine, config: Config) -> Iterator[Finding]:
    """Whether the engine uses the scales of this model's FP8 cache."""
    contract = engine.contract
    own = (support for models, support in contract.model_caches if models(config))
    support = next(own, contract.cache)
    if isinstance(support, Serves) and support.doubt:
        message = f"{engine} {support.doubt} ({support.source})."
        yield rules.SCALES_CONSUMED.warning("kv_cache_scheme", message, LOAD_TEST_IT)
