"""Run a decoder layer on one batch only as far as the requested intermediate activations.

Calibration needs these activations several times. They are cached if those of all the calibration
data fit in device memory. Otherwise they are recomputed, which is faster on a GPU than copying them
from the host.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal

from torch import Tensor

from quant_pipeline.runtime.experts import Routing
from quant_pipeline.runtime.layer import Batch, FusedLinears, Layer, LayerHook, Stop, Transform

# Names an activation: a linear layer's input or output, the nth attention output, a field of the
# routing, or the decoder layer's output.
Key = tuple[Literal["input", "output", "attention", "routing", "layer"], str | int]
ShouldCache = Callable[[Key], bool]
RESULT: Key = ("layer", 0)
ROUTING: list[Key] = [("routing", part) for part in Routing._fields]


def nothing(key: Key) -> bool:
    return False


def products(key: Key) -> bool:
    return key[0] in ("output", "attention")


class PartialForward(LayerHook):
    """One batch's forward pass, which caches the activations that `should_cache` selects."""

    def __init__(self, batch: Batch, should_cache: ShouldCache) -> None:
        self.batch, self.should_cache = batch, should_cache
        self._known: dict[Key, Tensor] = {}
        self._result: Batch | None = None
        self._start(set(), LayerHook())

    @property
    def nbytes(self) -> int:
        result = self._result.hidden.nbytes if self._result else 0
        return result + sum(tensor.nbytes for tensor in self._known.values())

    def values(self, layer: Layer, keys: Sequence[Key]) -> list[Tensor]:
        """Return the activations for `keys`, and stop the forward pass once the last is known."""
        self._start({*keys} - self._known.keys(), LayerHook())
        if self._wanted:
            with suppress(Stop):
                layer.call(self.batch, self)
        found = [self._known[key] for key in keys]
        self._known = {key: value for key, value in self._known.items() if self.should_cache(key)}
        return found

    def run(self, layer: Layer, watcher: LayerHook) -> Batch:
        """Run the whole layer, and pass each matmul that is not cached through `watcher`."""
        self._start(set(), watcher)
        result = layer.advance(self.batch, self)
        self._result = result if self.should_cache(RESULT) else None
        self._start(set(), LayerHook())  # Drop the watcher, which may hold Hessians.
        return result

    def finish(self, layer: Layer) -> Batch:
        """Return the layer's output, and clear the cache."""
        self.should_cache = nothing
        result = self._result or self.run(layer, LayerHook())
        self._known, self._result = {}, None
        return result

    def linear(self, fused: FusedLinears, x: Tensor, multiply: Transform) -> Tensor:
        name = fused[0].name
        if name in self._reached:  # Only the first call of a repeated linear layer is cached.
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
        # The cache holds and returns copies, because the layer may modify tensors in place.
        return self._known[key].clone() if key in self._known else self._note(key, compute())

    def _note(self, key: Key, value: Tensor) -> Tensor:
        if self._wanted == {key}:
            self._known[key] = value
            raise Stop
        if key not in self._known and (key in self._wanted or self.should_cache(key)):
            self._known[key] = value.clone()
            self._wanted.discard(key)
        return value
