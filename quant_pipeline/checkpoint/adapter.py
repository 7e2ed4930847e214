"""Read a LoRA adapter that PEFT saved, and refuse the kinds that servers don't apply as LoRA."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from quant_pipeline.checkpoint.files import TensorInfo, read_header, read_object
from quant_pipeline.errors import Refusal

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# The folder of a release that holds its converted adapters.
RELEASED = "adapters"
# The highest rank that vLLM serves.
MAX_RANK = 512
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_NOT_PLAIN = ("use_dora", "lora_bias", "layer_replication", "alora_invocation_tokens")
# These ways to initialize an adapter also change the weights that it is then trained on.
_CHANGES_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_MERGE = "Merge it into the original with PEFT's merge_and_unload, and quantize that."


@dataclass(frozen=True)
class Adapter:
    folder: Path
    config: dict[str, Any]
    headers: dict[str, TensorInfo]

    @property
    def name(self) -> str:
        """The name under which it is served."""
        return re.sub(r"[^\w.-]+", "-", self.folder.name).strip(".-") or "adapter"

    @cached_property
    def factors(self) -> dict[str, dict[str, str]]:
        """The names of the tensors `A` and `B`, for each module to whose output it adds B A x."""
        found: dict[str, dict[str, str]] = {}
        for tensor in self.headers:
            if match := _FACTOR.fullmatch(tensor):
                found.setdefault(match[1], {})[match[2]] = tensor
        return found

    @property
    def rank(self) -> int:
        return max(map(self.rank_of, self.factors))

    def rank_of(self, module: str) -> int:
        return self.headers[self.factors[module]["A"]].shape[0]

    def scaling(self, module: str) -> float:
        patterns, rank = self.config.get("alpha_pattern") or {}, self.rank_of(module)
        own = (patterns[key] for key in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = float(next(own, self.config["lora_alpha"]))
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)


def read_adapters(folders: Sequence[str]) -> list[Adapter]:
    adapters = [read_adapter(Path(folder)) for folder in folders]
    names = [adapter.name for adapter in adapters]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise Refusal(
            f"Two adapters would be served as {repeated}.", "Give their folders different names."
        )
    return adapters


def read_adapter(folder: Path) -> Adapter:
    if not (folder / CONFIG).is_file():
        cause = f"{folder} has no {CONFIG}." if folder.is_dir() else f"{folder} is not a folder."
        raise Refusal(cause, "Give --adapter the folder that PEFT's save_pretrained wrote.")
    if not (folder / WEIGHTS).is_file():
        fix = "Save the adapter with safe_serialization=True. Pickled weights are never opened."
        raise Refusal(f"{folder} has no {WEIGHTS}.", fix)
    adapter = Adapter(folder, read_object(folder / CONFIG), read_header(folder / WEIGHTS))
    config = adapter.config
    if str(config.get("peft_type", "LORA")).upper() != "LORA":
        raise Refusal(f"{folder} holds a {config['peft_type']} adapter, not a LoRA one.", _MERGE)
    for key in filter(config.get, (*_NOT_PLAIN, "target_parameters")):
        raise Refusal(f"{folder} sets {key}, and only LoRA on linear layers is tested.", _MERGE)
    if (start := str(config.get("init_lora_weights"))).lower().startswith(_CHANGES_BASE):
        raise Refusal(
            f"{folder} was initialized by {start}, so it was trained on other weights than the "
            "original's, and a server would apply it wrongly.",
            f"{_MERGE} Or save it with path_initial_model_for_weight_conversion, if PEFT can.",
        )
    if not isinstance(config.get("lora_alpha"), int | float):
        raise Refusal(f"{folder / CONFIG} has no lora_alpha.", "Save the adapter again.")
    pairs = [pair for pair in adapter.factors.values() if len(pair) == 2]
    paired = {name for pair in pairs for name in pair.values()}
    for name in sorted(adapter.headers):
        if name not in paired or len(adapter.headers[name].shape) != 2:
            raise Refusal(f"{folder} holds {name}, which is not half of a LoRA pair.", _MERGE)
    if not pairs:
        raise Refusal(f"{folder / WEIGHTS} holds no tensors.", "Save the adapter again.")
    if adapter.rank > MAX_RANK:
        raise Refusal(f"{folder} has rank {adapter.rank}, and the limit is {MAX_RANK}.", _MERGE)
    return adapter
