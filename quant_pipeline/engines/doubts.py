"""What the contracts can't vouch for. `check`, `plan` and a run's verdict all say it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from quant_pipeline.checkpoint.config import Config, text_config
from quant_pipeline.engines.architectures import architecture
from quant_pipeline.engines.contract import Contract, Serves
from quant_pipeline.engines.engine import Engine
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding

LOAD_TEST_IT = "Load-test it on your release before you rely on it."
# Loaders skip rotary buffers and cache scales. Prediction layers have a loader of their own.
SKIPPED = r"rotary_emb\.|\.[kv]_scale$|mtp"


def unread_rules(engine: Engine, config: Config, linears: Iterable[str] = ()) -> Iterator[Finding]:
    """`linears` are those of the decoder that are quantized."""
    if not engine.was_read:
        yield rules.ENGINE_FORMAT.unchecked(
            str(engine),
            f"The rules of {engine} were not read. Those of {engine.contract.version} were "
            "applied, and this release may reject or misread what that one serves.",
            LOAD_TEST_IT,
        )
    if engine.name != "transformers" and not isinstance(config.get("architectures"), list):
        yield rules.ENGINE_ARCHITECTURE.unchecked(
            "config.json",
            f"It has no list of `architectures`, by which {engine} chooses the model's class. "
            "The engine may build another class, or none.",
            'Name the class in the source\'s config.json, as in ["LlamaForCausalLM"].',
        )
    if reason := _unread_class(engine.contract, config, linears):
        yield rules.ENGINE_ARCHITECTURE.unchecked(
            architecture(config),
            f"How {engine} loads the architecture {architecture(config)} is unread: {reason}. It "
            "may fuse, rename or leave unquantized other layers than the rules expect.",
            LOAD_TEST_IT,
        )


def _unread_class(contract: Contract, config: Config, linears: Iterable[str]) -> str | None:
    if contract.studied(config):
        return None
    built = contract.model_class(config)
    if built.unread:
        return built.unread
    decided = (*built.quantizable, *built.unquantized)
    globs = [each.glob for each in contract.exclusions if each.model(config)]
    for name in linears:
        if built.place(name) not in decided and not any(fnmatchcase(name, g) for g in globs):
            return f"its class does not show whether it takes {name} quantized"
    return None


def stray_tensors(config: Config, unloaded: Iterable[str]) -> list[str]:
    """Of the tensors that transformers never loads, those that a server has no use for either."""
    text = text_config(config)
    predicts_ahead = any(text[key] for key in text if re.search("nextn|mtp", key))
    expected = rf"{SKIPPED}|layers\.\d+\." if predicts_ahead else SKIPPED
    return [name for name in unloaded if not re.search(expected, name)]


def stray_doubts(engine: Engine, strays: Sequence[str]) -> Iterator[Finding]:
    if strays and engine.name != "transformers":
        yield rules.TENSOR_NAMES.unchecked(
            strays[0],
            f"The model has no place for {strays[0]}, and {engine} may fail on such a tensor.",
            "Load the source with `from_pretrained`, save it in a new folder, and quantize that.",
        )


def cache_doubts(engine: Engine, config: Config) -> Iterator[Finding]:
    """Whether the engine uses the scales of this model's FP8 cache."""
    contract = engine.contract
    own = (support for models, support in contract.model_caches if models(config))
    support = next(own, contract.cache)
    if isinstance(support, Serves) and support.doubt:
        message = f"{engine} {support.doubt} ({support.source})."
        yield rules.SCALES_CONSUMED.warning("kv_cache_scheme", message, LOAD_TEST_IT)
