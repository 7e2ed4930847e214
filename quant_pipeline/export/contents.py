"""What a checkpoint holds: all that a layout needs to know, besides the codes."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.engines.engine import Engine
from quant_pipeline.engines.serving import supports
from quant_pipeline.formats import Format
from quant_pipeline.models.inventory import Inventory, Linear
from quant_pipeline.schema.spec import QuantSpec


@dataclass(frozen=True)
class Contents:
    config: Config
    inventory: Inventory
    spec: QuantSpec
    # The quantized linears.
    formats: dict[str, Format]
    # Every other matrix in the source's files, without `.weight`.
    matrices: list[str]
    # Those that read this layout.
    engines: list[Engine]
    layout: str

    @property
    def head(self) -> Format | None:
        return self.spec.scheme(self.spec.head) if self.spec.head else None

    @cached_property
    def schemes(self) -> set[Format]:
        return {*self.formats.values(), *filter(None, [self.head])}

    @cached_property
    def needs_bfloat16(self) -> bool:
        """Whether some engine's kernel for one of the formats takes no other dtype."""
        layouts = {str(engine): self.layout for engine in self.engines}
        return any(one.needs_bfloat16 for s in self.schemes for one in supports(layouts, s))

    @property
    def stack(self) -> str:
        return self.inventory.stack

    def linears(self, format: Format | None = None) -> list[Linear]:
        """The quantized linears, or only those in one format."""
        known = self.inventory.linears
        return [known[name] for name, own in self.formats.items() if format in (None, own)]

    @property
    def unquantized(self) -> list[str]:
        """What an engine could take for a linear within the decoder's stack, but must not."""
        inside = [name for name in self.matrices if name.startswith(f"{self.stack}.")]
        return _unique(
            name for name in [*self.inventory.linears, *inside] if name not in self.formats
        )

    @property
    def towers(self) -> list[str]:
        """The modules beside the decoder's stack: the head, a vision tower, `mtp` and the like."""
        trunk = set(self.stack.split("."))
        outside = (name for name in self.matrices if not name.startswith(f"{self.stack}."))
        roots = (n if n.startswith("lm_head.") else _first_branch(n, trunk) for n in outside)
        # A tied head is in no file, but loaders build it.
        towers = _unique(["lm_head", *(root for root in roots if "embed_tokens" not in root)])
        quantized = ("lm_head", self.inventory.head.name) if self.head else ()
        return [tower for tower in towers if tower not in quantized]


def _first_branch(name: str, trunk: set[str]) -> str:
    parts = name.split(".")
    depth = next((i for i, part in enumerate(parts) if part not in trunk), len(parts))
    return ".".join(parts[: depth + 1])


def _unique(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
