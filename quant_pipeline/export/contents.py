"""Describe what a checkpoint holds: everything that a layout's writer needs besides the codes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checkpoint.names import experts_name, fused_name
from quant_pipeline.engines.engine import Engine
from quant_pipeline.engines.serving import engine_aliases, supports
from quant_pipeline.formats import Format
from quant_pipeline.models.inventory import Inventory, Linear
from quant_pipeline.models.mtp import MtpLayout, find_mtp, mtp_tensors
from quant_pipeline.schema.spec import QuantSpec


@dataclass(frozen=True)
class Contents:
    config: Config
    inventory: Inventory
    spec: QuantSpec
    # The format of each quantized linear layer.
    formats: dict[str, Format]
    # The name of every matrix in the source's files, without `.weight`.
    matrices: list[str]
    # The engines that will read this layout.
    engines: list[Engine]
    layout: str
    # The format of each quantized linear layer of the MTP layer.
    mtp: dict[str, Format] = field(default_factory=dict)

    @property
    def head(self) -> Format | None:
        return self.spec.scheme(self.spec.head) if self.spec.head else None

    @cached_property
    def schemes(self) -> set[Format]:
        return {*self.formats.values(), *self.mtp.values(), *filter(None, [self.head])}

    @cached_property
    def needs_bfloat16(self) -> bool:
        """Whether any engine's kernel for any of the formats accepts only bfloat16."""
        layouts = {str(engine): self.layout for engine in self.engines}
        return any(kernel.needs_bfloat16 for s in self.schemes for kernel in supports(layouts, s))

    @property
    def stack(self) -> str:
        return self.inventory.stack

    def aliases(self, names: Iterable[str]) -> list[str]:
        """Return the other names under which the engines look up these modules."""
        renamed = (engine_aliases(self.engines, self.layout, self.config, name) for name in names)
        return [alias for aliases in renamed for alias in aliases]

    def fused(self, name: str) -> str:
        """Return the fused group of a quantized linear layer, in the decoder or the MTP layer."""
        return self.inventory.linears[
            self._mtp_layout.in_template(name) if name in self.mtp else name
        ].fused

    def linears(self, format: Format | None = None) -> list[Linear]:
        """Return the quantized linear layers, or only those in one format."""
        known = self.inventory.linears
        return [known[name] for name, planned in self.formats.items() if format in (None, planned)]

    def names_of(self, linear: str) -> list[str]:
        """Return every name under which an engine may look up this linear layer.

        Engines look up a fused matrix, or all of a layer's experts, as one module, and some rename
        it.
        """
        names = [*filter(None, [experts_name(linear) or fused_name(linear)]), linear]
        return [*names, *self.aliases(names)]

    @property
    def unquantized(self) -> list[str]:
        """The unquantized matrices in the decoder layers, which the config must tell engines to
        skip.
        """
        inside = [name for name in self.matrices if name.startswith(f"{self.stack}.")]
        names = [name for name in [*self.inventory.linears, *inside] if name not in self.formats]
        names = [name for name in names if name not in self.mtp]
        # A layer that reuses another's KV cache has no k_proj or v_proj, but engines look them up.
        queries = (name for name in names if name.endswith(".q_proj"))
        absent = [f"{name.removesuffix('q_proj')}{part}_proj" for name in queries for part in "kv"]
        return _unique([*names, *absent])

    @property
    def mtp_layers(self) -> list[str]:
        """The MTP layers to exclude whole. They are numbered after the decoder's or under `mtp`."""
        if self.mtp:
            return []
        stack, depth = re.escape(self.stack), self.inventory.layer_count
        found = (re.match(rf"({stack}|.*\bmtp\.layers)\.(\d+)(?=\.)", n) for n in self.matrices)
        return _unique(m[0] for m in found if m and (m[1] != self.stack or int(m[2]) >= depth))

    @property
    def unquantized_in_mtp(self) -> list[str]:
        """The other modules of a partly quantized MTP layer, which can't be excluded as a whole."""
        if not self.mtp:
            return []
        names = [name for name in mtp_tensors(self.matrices, self.config) if name not in self.mtp]
        # vLLM builds a head in a numbered MTP layer, and then replaces it with the model's.
        head = [f"{self._mtp_layout.modules.block}.head"] * self._mtp_layout.is_numbered
        return [alias for name in (*names, *head) for alias in self.mtp_names(name)]

    def mtp_names(self, name: str) -> list[str]:
        """Return a module of the MTP layer under its own name, and under any engine's."""
        layout = self._mtp_layout
        if not (layout.is_numbered and layout.is_in_block(name)):
            return [name]
        renamed = (mtp.name for engine in self.engines if (mtp := engine.contract.mtp_layer))
        return [name, *(name.replace(layout.modules.block, block, 1) for block in renamed)]

    @cached_property
    def _mtp_layout(self) -> MtpLayout:
        layout = find_mtp(self.inventory)
        assert layout
        return layout

    @property
    def outer_modules(self) -> list[str]:
        """The unquantized modules outside the decoder layers: head, vision encoder, MTP layer.

        An engine may build even a numbered MTP layer outside the decoder, under a name of its own.
        """
        trunk = set(self.stack.split("."))
        outside = (name for name in self.matrices if not name.startswith(f"{self.stack}."))
        outside = (name for name in outside if not (self.mtp and name.startswith("mtp.")))
        roots = (n if n.startswith("lm_head.") else _first_branch(n, trunk) for n in outside)
        # A tied head has no tensor in the files, but loaders still build it.
        modules = _unique(["lm_head", *(root for root in roots if "embed_tokens" not in root)])
        modules = _unique([*modules, *self.aliases(modules)])
        if any(layer.startswith(f"{self.stack}.") for layer in self.mtp_layers):
            modules += [mtp.name for engine in self.engines if (mtp := engine.contract.mtp_layer)]
        quantized = ("lm_head", self.inventory.head.name) if self.head else ()
        return [module for module in modules if module not in quantized]


def _first_branch(name: str, trunk: set[str]) -> str:
    parts = name.split(".")
    depth = next((i for i, part in enumerate(parts) if part not in trunk), len(parts))
    return ".".join(parts[: depth + 1])


def _unique(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
