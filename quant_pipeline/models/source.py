"""Read a source checkpoint's files as the parameters of the unquantized model."""

import copy
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quant_pipeline.checkpoint.encoded import (
    EncodedInfo,
    one_expert,
    plain_headers,
    prequantized_method,
)
from quant_pipeline.checkpoint.files import (
    REFETCH,
    TensorInfo,
    folder_weights,
    read_ahead,
    read_headers,
)
from quant_pipeline.devices.copies import to_device
from quant_pipeline.errors import Refusal, SourceChanged
from quant_pipeline.models.decoding import (
    PrequantizedWeight,
    read_plain,
    read_plain_stack,
    read_prequantized,
    storage_of,
)
from quant_pipeline.models.inventory import Linear, take_inventory
from quant_pipeline.models.parameter_views import Conversion
from quant_pipeline.models.skeleton import build_skeleton


class Source:
    def __init__(
        self, folder: Path, tensors: Mapping[str, Tensor] | None = None, device: str = "cpu"
    ) -> None:
        """Open `folder`. If given, `tensors` replaces the folder's tensors, by checkpoint name."""
        self.folder, self.device, self._tensors = folder, torch.device(device), tensors
        self.skeleton = build_skeleton(folder)
        self.headers = self._read_headers()
        self._stamps = {
            file: _stamp(file) for file in {info.file for info in self.headers.values()}
        }
        # The size in memory, which for a pre-quantized source is the size after dequantization.
        self.source_bytes = sum(info.end - info.start for info in self.headers.values())
        self._names = set(self.headers if tensors is None else tensors)
        self.inventory = take_inventory(folder, self.skeleton, sorted(self._names))
        self._state = self.skeleton.state_dict()

    @cached_property
    def stored_parameters(self) -> set[str]:
        views, conversions = self.inventory.views, self.inventory.conversions
        converted = {name for conversion in conversions for name in conversion.parameters}
        return converted | {views[name].parameter for name in self._names & views.keys()}

    def read(
        self, prefix: str | tuple[str, ...], skip: Container[str] = (), without: Container[str] = ()
    ) -> dict[str, Tensor]:
        """Read the parameters whose names start with `prefix`, except those in `without`.

        Tensors named in `skip` stay uninitialized, for the caller to fill in.
        """
        parameters = {
            name: torch.empty(like.shape, dtype=like.dtype, device=self.device)
            for name, like in self._state.items()
            if name.startswith(prefix) and name not in without
        }
        unfilled = {name: tensor.numel() for name, tensor in parameters.items()}

        def fill(parameter: str, place: Tensor, name: str, stored: Tensor) -> None:
            _refuse_other_shape(name, stored.shape, place.shape)
            place.copy_(stored)
            unfilled[parameter] -= place.numel()

        for name, view in self.inventory.views.items():
            if view.parameter in parameters and name in self._names:
                place = view.view(parameters[view.parameter])
                if all(part in skip for part in self._parts.get(name, [name])):
                    unfilled[view.parameter] -= place.numel()
                    continue
                fill(view.parameter, place, name, view.oriented(self._tensor(name), place.shape))
        for conversion in self.inventory.conversions:
            if not parameters.keys().isdisjoint(conversion.parameters):
                for name, tensor in self._convert(conversion).items():
                    fill(name, parameters[name], name, tensor)
        self.refuse_if_changed()
        if missing := [name for name, count in unfilled.items() if count > 0]:
            raise Refusal(f"The files in {self.folder} lack {missing[0]}.", REFETCH)
        return parameters

    def prefetch(self, prefix: str, roles: Container[str] | None = None) -> None:
        """Pull the tensors under `prefix` into the page cache, which all ranks share.

        If `roles` is given, the weights of linear layers with other roles are left out.
        """
        views, linears = self.inventory.views, self.inventory.linears
        infos: list[TensorInfo] = []
        for name, info in self.headers.items() if self._tensors is None else ():
            if name in views and views[name].parameter.startswith(prefix):
                held = (linears[w.removesuffix(".weight")] for w in self._parts.get(name, ()))
                if roles is None or name not in self._parts or any(x.role in roles for x in held):
                    infos += info.parts.values() if isinstance(info, EncodedInfo) else [info]
        read_ahead(infos)

    def stack(self, linears: Sequence[Linear]) -> Tensor:
        """Read the weights of some experts' linear layers of one shape, as one tensor."""
        located = [*map(self._locate, linears)]
        if len({(storage_of(info), transposed) for info, transposed, _ in located}) > 1:
            return torch.stack([*map(self.matrix, linears)])
        # An expert's gate and up projections may be stored as one matrix.
        shared = [(info, [*places]) for info, places in groupby(located, itemgetter(0))]
        stack = self._read([info for info, _ in shared])
        stack = stack.mT if located[0][1] else stack
        if any(rows != slice(None) for _, _, rows in located):
            pairs = zip(stack, shared, strict=True)
            stack = torch.stack(
                [whole[rows] for whole, (_, places) in pairs for *_, rows in places]
            )
        _refuse_other_shape(
            linears[0].weight, stack.shape[1:], (linears[0].rows, linears[0].columns)
        )
        return stack

    def matrix(self, linear: Linear) -> Tensor:
        """Read one linear layer's weight, without the rest of its layer or of its 3-D tensor."""
        ((_, matrix),) = self.matrices([linear])
        return matrix.contiguous()

    def matrices(self, linears: Iterable[Linear]) -> Iterator[tuple[Linear, Tensor]]:
        """Yield the weights of linear layers, reading a matrix that several share only once."""
        last: object = None
        stored = torch.empty(0)
        for linear in sorted(linears, key=lambda linear: (linear.source, linear.expert or 0)):
            if self._tensors is None or linear.expert is None:
                info, transposed, rows = self._locate(linear)
                stored, last = stored if info == last else self._read([info])[0], info
                matrix = stored.T if transposed else stored
                matrix = matrix if rows == slice(None) else matrix[rows]
            else:
                # The stored tensor may hold all experts, so it stays on the host.
                stored = stored if linear.source == last else self._tensors[linear.source]
                matrix, last = to_device(self._in_stack(linear, stored), self.device), linear.source
            _refuse_other_shape(linear.weight, matrix.shape, (linear.rows, linear.columns))
            yield linear, matrix

    def prequantized(self, linear: Linear) -> PrequantizedWeight | None:
        """Return the linear layer's stored codes and scales, if it is quantized in the source."""
        info, transposed, rows = self._locate(linear)
        if not isinstance(info, EncodedInfo):
            return None
        whole = read_prequantized(info, self.device)
        return (whole.flipped() if transposed != info.transposed else whole).part(rows)

    def refuse_if_changed(self) -> None:
        """Raise if the files changed since they were opened.

        Otherwise a layer could be calibrated from other weights, and then reused by a resumed run.
        """
        if self._tensors is None and any(_stamp(f) != old for f, old in self._stamps.items()):
            raise SourceChanged(self.folder)

    def _locate(self, linear: Linear) -> tuple[TensorInfo, bool, slice]:
        """Return the linear layer's stored matrix, whether it is transposed, and its own rows."""
        if (info := self.headers.get(linear.source)) is None:
            raise Refusal(f"The files in {self.folder} lack {linear.source}.", REFETCH)
        if len(info.shape) != 3 or linear.expert is None:
            return info, False, slice(None)
        first = self.inventory.views[linear.source]
        view = self.inventory.views[linear.weight].inside(first)
        implied = first.view(self._state[view.parameter]).shape
        is_flipped = first.flips and info.shape != implied
        shape = (info.shape[0], *info.shape[:0:-1]) if is_flipped else info.shape
        _refuse_other_shape(linear.source, shape, implied)
        rows = slice(view.part * linear.rows, (view.part + 1) * linear.rows)
        return one_expert(info, linear.expert, info.shape[0]), view.transposed != is_flipped, rows

    def _in_stack(self, linear: Linear, stored: Tensor) -> Tensor:
        """Return an expert's matrix from its stored tensor, which may hold all experts'."""
        view, first = self.inventory.views[linear.weight], self.inventory.views[linear.source]
        if first.expert is not None:
            return stored
        implied = first.view(self._state[view.parameter]).shape
        stored = first.oriented(stored, implied)
        _refuse_other_shape(linear.source, stored.shape, implied)
        return view.inside(first).view(stored)

    @cached_property
    def _parts(self) -> dict[str, list[str]]:
        """The names of the linear layers' weights that each stored tensor holds."""
        parts = defaultdict(list)
        for linear in self.inventory.linears.values():
            parts[linear.source].append(linear.weight)
        return dict(parts)

    def _read_headers(self) -> dict[str, TensorInfo]:
        return plain_headers(self.folder) if self._tensors is None else read_headers(self.folder)

    def _read(self, infos: list[TensorInfo]) -> Tensor:
        return read_plain_stack(infos, self.device)

    def _tensor(self, name: str) -> Tensor:
        if self._tensors is None:
            return self._read([self.headers[name]])[0]
        return to_device(self._tensors[name], self.device)

    def _convert(self, conversion: Conversion) -> dict[str, Tensor]:
        rule = copy.deepcopy(conversion.rule)
        for name in sorted(conversion.sources, key=lambda name: (len(name), name)):
            rule.add_tensor(conversion.first, name, conversion.sources[name], self._tensor(name))
        converted = rule.convert(conversion.first, model=self.skeleton, config=self.skeleton.config)
        return {
            name: value[0] if isinstance(value, list) else value
            for name, value in converted.items()
        }


def load_whole(folder: Path, **options: Any) -> Any:
    """Load the whole model with `from_pretrained`, dequantizing a pre-quantized source first."""
    skeleton = build_skeleton(folder)
    options = {"config": skeleton.config, "dtype": skeleton.dtype} | options
    if not prequantized_method(folder) and not folder_weights(folder).unlisted:
        return type(skeleton).from_pretrained(folder, use_safetensors=True, **options)
    tensors = {name: read_plain(info) for name, info in plain_headers(folder).items()}
    loaded = type(skeleton).from_pretrained(None, state_dict=tensors, **options)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    if (folder / "generation_config.json").is_file():
        model.generation_config = model.generation_config.from_pretrained(folder)
    return loaded


def _refuse_other_shape(name: str, stored: tuple[int, ...], implied: tuple[int, ...]) -> None:
    if stored != implied:
        cause = f"{name} has shape {tuple(stored)}, but config.json implies {tuple(implied)}."
        raise Refusal(cause, REFETCH)


def _stamp(file: Path) -> tuple[int, ...] | None:
    stat = file.stat() if file.exists() else None
    return stat and (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
