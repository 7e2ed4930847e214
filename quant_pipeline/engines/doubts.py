"""Findings for whatever an engine's contract does not cover.

`check`, `quant-pipeline plan` and the load test all report these.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from quant_pipeline.checkpoint.config import Config, text_config
from quant_pipeline.engines.architectures import architecture
from quant_pipeline.engines.contract import Contract, Rejects
from quant_pipeline.engines.engine import Engine
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding

LOAD_TEST_IT = "Run a load test on your version of the engine before you rely on this checkpoint."
# Loaders skip rotary buffers and KV cache scales, and MTP layers have a separate loader.
SKIPPED = r"rotary_emb\.|\.[kv]_scale$|mtp"


def unread_rules(engine: Engine, config: Config, linears: Iterable[str] = ()) -> Iterator[Finding]:
    """Report an engine version or a model class whose source we have not read.

    `linears` names the quantized linear layers of the decoder.
    """
    if not engine.was_read:
        yield rules.ENGINE_FORMAT.unchecked(
            str(engine),
            f"The loading rules of {engine} were not read from its source. Those of version "
            f"{engine.contract.version} were applied instead, so your version may still reject or "
            "misread this checkpoint.",
            LOAD_TEST_IT,
        )
    if engine.name != "transformers" and not isinstance(config.get("architectures"), list):
        yield rules.ENGINE_ARCHITECTURE.unchecked(
            "config.json",
            f"The config has no `architectures` list, which {engine} uses to choose the model "
            "class. The engine may build the wrong class, or fail.",
            'Name the class in the source\'s config.json, as in ["LlamaForCausalLM"].',
        )
    if reason := _unread_class(engine.contract, config, linears):
        yield rules.ENGINE_ARCHITECTURE.unchecked(
            architecture(config),
            f"How {engine} loads the architecture {architecture(config)} is unknown: {reason}. The "
            "engine may fuse, rename or skip layers differently from what the checks assume.",
            LOAD_TEST_IT,
        )


def _unread_class(contract: Contract, config: Config, linears: Iterable[str]) -> str | None:
    """Return why we can't tell how the engine loads these layers, or None if we can."""
    if contract.studied(config):
        return None
    model_class = contract.model_class(config)
    if model_class.unread:
        return model_class.unread
    decided = (*model_class.quantizable, *model_class.unquantized)
    globs = [exclusion.glob for exclusion in contract.exclusions_for(config)]
    for name in linears:
        if model_class.place(name) not in decided and not any(fnmatchcase(name, g) for g in globs):
            return f"its model class does not show whether {name} can be quantized"
    return None


def stray_tensors(config: Config, unloaded: Iterable[str]) -> list[str]:
    """Return the tensors in `unloaded`, which transformers skips, that servers don't use either."""
    text = text_config(config)
    has_mtp = any(text[key] for key in text if re.search("nextn|mtp", key))
    expected = rf"{SKIPPED}|layers\.\d+\." if has_mtp else SKIPPED
    return [name for name in unloaded if not re.search(expected, name)]


def stray_doubts(engine: Engine, strays: Sequence[str]) -> Iterator[Finding]:
    """Report that a server may fail on tensors that match no parameter of the model."""
    if strays and engine.name != "transformers":
        yield rules.TENSOR_NAMES.unchecked(
            strays[0],
            f"No parameter of the model matches {strays[0]}, so {engine} may fail to load it.",
            "Load the source with `from_pretrained`, save it in a new folder, and quantize that.",
        )


def cache_doubts(engine: Engine, config: Config) -> Iterator[Finding]:
    """Report an error if the engine ignores this model's KV cache scales, or warn if it may."""
    support = engine.contract.kv_cache_for(config)
    if isinstance(support, Rejects):
        message = f"{engine} {support.reason} ({support.source})."
        fix = "Serve it on another engine, or quantize again without a quantized KV cache."
        yield rules.SCALES_CONSUMED.error("kv_cache_scheme", message, fix)
    elif support.doubt:
        message = f"{engine} {support.doubt} ({support.source})."
        yield rules.SCALES_CONSUMED.warning("kv_cache_scheme", message, LOAD_TEST_IT)
