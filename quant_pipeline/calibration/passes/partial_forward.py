"""Running a layer on one batch as far as it takes to learn some of its inner values.

Calibration needs a layer's inner values several times. They are remembered where all of the text's
fit in memory, and computed again otherwise, which a GPU does sooner than it could copy them.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal

from torch import Tensor

from quant_pipeline.runtime.layer import Batch, FusedLinears, Layer, LayerHook, Routing, Transform
from quant_pipeline.runtime.streaming import Stop

# A linear's input or output, the nth attention's result, part of the routing, or the layer's own.
Key = tuple[Literal["input", "output", "attention", "routing", "layer"], str | int]
Remembers = Callable[[Key], bool]
RESULT: Key = ("layer", 0)
ROUTING: list[Key] = [("routing", part) for part in Routing._fields]


def nothing(key: Key) -> bool:
    return False


def products(key: Key) -> bool:
    return key[0] in ("output", "attention")


class PartialForward(LayerHook):
    def __init__(self, batch: Batch, remembers: Remembers) -> None:
        self.batch, self.remembers = batch, remembers
        self._known: dict[Key, Tensor] = {}
        self._result: Batch | None = None
        self._start(set(), LayerHook())

    @property
    def nbytes(self) -> int:
        result = self._result.hidden.nbytes if self._result else 0
        return result + sum(tensor.nbytes for tensor in self._known.values())

    def values(self, layer: Layer, keys: Sequence[Key]) -> list[Tensor]:
        self._start({*keys} - self._known.keys(), LayerHook())
        if self._wanted:
            with suppress(Stop):
                layer.call(self.batch, self)
        found = [self._known[key] for key in keys]
        self._known = {key: one for key, one in self._known.items() if self.remembers(key)}
        return found

    def run(self, layer: Layer, watcher: LayerHook) -> Batch:
        """All of the layer, with its products in view."""
        self._start(set(), watcher)
        result = layer.advance(self.batch, self)
        self._result = result if self.remembers(RESULT) else None
        self._start(set(), LayerHook())  # A watcher may hold Hessians.
        return result

    def finish(self, layer: Layer) -> Batch:
        """The layer's result. Everything is forgotten."""
        self.remembers = nothing
        result = self._result or self.run(layer, LayerHook())
        self._known, self._result = {}, None
        return result

    def linear(self, fused: FusedLinears, x: Tensor, multiply: Transform) -> Tensor:
        name = fused[0].name
        if name in self._reached:  # A linear that is used twice has no one value.
            return self._watcher.linear(fused, x, multiply)
        self._reached.add(name)
        self._note(("input", name), x)
        return self._once(("output", name), lambda: self._watcher.linear(fused, x, multiply))

    def attention(self, keys: Tensor, values: Tensor, attend: Callable[[], Tensor]) -> Tensor:
        self._attentions += 1
        return self._once(("attention", self._attentions), attend)

    def route(self, routing: Routing) -> None:
        for key, value in zip(ROUTING, routing, strict=True):
            self._note(key, value)

    def _start(self, wanted: set[Key], watcher: LayerHook) -> None:
        self._wanted, self._watcher, self._attentions = wanted, watcher, 0
        self._reached: set[str] = set()

    def _once(self, key: Key, compute: Callable[[], Tensor]) -> Tensor:
        # Copies, since the layer may write over what it is given.
        return self._known[key].clone() if key in self._known else self._note(key, compute())

    def _note(self, key: Key, value: Tensor) -> Tensor:
        if self._wanted == {key}:
            self._known[key] = value
            raise Stop
        if key not in self._known and (key in self._wanted or self.remembers(key)):
            self._known[key] = value.clone()
            self._wanted.discard(key)
        return value
