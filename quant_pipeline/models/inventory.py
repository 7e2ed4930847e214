"""List the linear layers of a model's decoder from its config and tensor names, without weights."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quant_pipeline.checkpoint.encoded import plain_names
from quant_pipeline.checkpoint.files import read_config, weights_dtype
from quant_pipeline.checkpoint.names import fused_groups, is_router
from quant_pipeline.checkpoint.shards import refuse_errors
from quant_pipeline.errors import Refusal
from quant_pipeline.models.parameter_views import Conversion, ParameterView, Placement, saved_names
from quant_pipeline.models.reconcile import surplus_experts
from quant_pipeline.models.skeleton import (
    build_skeleton,
    decoder_layers,
    output_head,
    remote_code_is_trusted,
)
from quant_pipeline.models.token_mixers import (
    find_token_mixers,
    find_uncalled_linears,
    without_numbers,
)


@dataclass(frozen=True)
class Linear:
    """One linear layer of the decoder. Each matrix of each routed expert counts as one."""

    # Its name in the checkpoint, and its name in transformers' model.
    name: str
    module: str
    layer: int
    rows: int
    columns: int
    # Linear layers with the same `fused` share a global scale. Those with the same `group` must
    # share a format.
    fused: str
    group: str
    expert: int | None
    # The name of the tensor that holds its weight in the source's files.
    source: str
    # The reason why it is never quantized, such as "router", or None.
    kept: str | None

    @property
    def weight(self) -> str:
        return f"{self.name}.weight"

    @cached_property
    def role(self) -> str:
        """Its name without the layer and expert indices."""
        return without_numbers(self.name)


@dataclass(frozen=True)
class Inventory:
    linears: dict[str, Linear]
    layer_count: int
    dtype: torch.dtype
    # Where each checkpoint tensor lies in the model. The experts of a 3-D tensor are also listed
    # under their per-expert names.
    views: dict[str, ParameterView]
    # The checkpoint tensors that transformers never loads, such as an MTP layer's.
    unloaded: list[str]
    # The output head, which is not in `linears`. If it is tied, its `source` is the embeddings.
    head: Linear
    config: Any = field(repr=False, compare=False)
    conversions: list[Conversion] = field(default_factory=list)
    # Whether transformers can load experts from one tensor per expert, as the export writes them.
    restacks_experts: bool = True
    # False if the tensors' names were unknown, and inferred from the config.
    has_files: bool = True
    # The folder that holds the model's config.
    folder: Path = field(default=Path(), compare=False)

    @cached_property
    def token_mixers(self) -> set[str]:
        return _probed(find_token_mixers, self.config)

    @cached_property
    def uncalled(self) -> list[str]:
        """The linear layers whose modules the model never calls, so that no input is observed."""
        modules: set[str] = set()
        with suppress(Exception):  # If a small model can't run, the rehearsal reports why.
            modules = _probed(find_uncalled_linears, self.config)
        dense = (x for x in self.linears.values() if x.expert is None and not x.kept)
        return [linear.name for linear in dense if without_numbers(linear.module) in modules]

    @cached_property
    def parameters(self) -> set[str]:
        return {view.parameter for view in self.views.values()}

    @property
    def stack(self) -> str:
        """The checkpoint's name for the list of decoder layers, such as `model.layers`."""
        linear = next(iter(self.linears.values()))
        return linear.name.partition(f".{linear.layer}.")[0]


# A rehearsal takes its twin's inventory between two uses of the model's.
KEPT_INVENTORIES = 4
_recent: dict[object, Inventory] = {}
_probes: dict[object, set[str]] = {}


def _probed(probe: Callable[[Any], set[str]], config: Any) -> set[str]:
    """Run a probe once for each config, wherever that is stored."""
    key = probe, type(config), repr(config.to_dict() | {"_name_or_path": ""})
    if key not in _probes:
        _probes[key] = probe(config)
    return _probes[key]


def take_inventory(folder: Path, skeleton: Any = None, names: list[str] | None = None) -> Inventory:
    """List the linear layers of the model in `folder`, whose tensors may be given as `names`.

    Many steps need a large model's inventory, which takes seconds, so the last few are kept.
    `skeleton` only saves building that again.
    """
    names = names or plain_names(folder)
    config = repr(read_config(folder)), weights_dtype(folder), remote_code_is_trusted()
    key = folder, config, tuple(names or ())
    if (inventory := _recent.pop(key, None)) is None:
        inventory = _inventory(build_skeleton(folder) if skeleton is None else skeleton, names)
        inventory = replace(inventory, folder=folder)
    _recent[key] = inventory
    for old in list(_recent)[:-KEPT_INVENTORIES]:
        _recent.pop(old, None)
    return inventory


def _inventory(model: Any, names: list[str] | None) -> Inventory:
    stack, layers = decoder_layers(model)
    placement = Placement(model)
    state = placement.state
    # If the tensor names are unknown, assume the names that transformers would save.
    views, conversions = placement.place(names or saved_names(model, state))
    refuse_errors(surplus_experts(views, state))
    converted = (name for conversion in conversions for name in conversion.sources)
    unloaded = sorted({*(names or ())} - {*views, *converted})
    matrices = {
        source: _matrices(placement, source, view)
        for source, view in views.items()
        if view.parameter.startswith(f"{stack}.")
    }
    groups = fused_groups(chain.from_iterable(matrices.values()), model.config.model_type)
    linears, shapes = {}, {}
    for source, parts in matrices.items():
        layer = int(views[source].parameter.removeprefix(f"{stack}.").partition(".")[0])
        for name, part in parts.items():
            views[f"{name}.weight"] = part
            if (place := (part.parameter, part.part, part.parts)) not in shapes:
                shapes[place] = part.view(state[part.parameter]).shape
            rows, columns = shapes[place]
            module, fused = part.parameter.rpartition(".")[0], groups[name]
            kept = None if part.expert is not None else _reason_to_keep(model, module)
            group = fused
            if part.expert is not None:
                group = name.rsplit(".", 2)[0]
                module = f"{module}.{part.expert}.{name.rpartition('.')[2]}"
            linears[name] = Linear(
                name, module, layer, rows, columns, fused, group, part.expert, source, kept
            )
    if not linears:
        raise Refusal(
            f"The decoder of {type(model).__name__} has no linear layers that the files name.",
            "Engines read quantized weights only into nn.Linear layers, which GPT-2's Conv1D "
            "is not. Choose another model.",
        )
    ordered = sorted(
        linears.values(), key=lambda linear: (linear.layer, linear.expert or 0, linear.name)
    )
    head = _head(model, views, len(layers), has_files=bool(names))
    by_name = {linear.name: linear for linear in ordered}
    restacks = all(placement.loads(linear.weight) for linear in ordered if linear.expert == 0)
    return Inventory(
        by_name,
        len(layers),
        model.dtype,
        views,
        unloaded,
        head,
        model.config,
        conversions,
        restacks,
        has_files=bool(names),
    )


def _head(model: Any, views: dict[str, ParameterView], layer: int, has_files: bool) -> Linear:
    head = output_head(model)
    module = next(name for name, child in model.named_modules() if child is head)
    parameter = f"{module}.weight"
    stored = {view.parameter: name for name, view in views.items()}
    weight = stored.get(parameter) or saved_names(model, {parameter: head.weight})[0]
    tied_to = model.get_expanded_tied_weights_keys(all_submodels=True).get(parameter)
    source = weight if has_files and parameter in stored else stored.get(tied_to, weight)
    name, (rows, columns) = weight.removesuffix(".weight"), head.weight.shape
    return Linear(name, module, layer, rows, columns, name, name, None, source, None)


def _matrices(placement: Placement, source: str, view: ParameterView) -> dict[str, ParameterView]:
    """Return the linear layers that one checkpoint tensor holds."""
    if view.expert is not None:
        return {source.removesuffix(".weight"): view}
    model, parameter = placement.model, placement.state[view.parameter]
    path, _, leaf = view.parameter.rpartition(".")
    module = model.get_submodule(path)
    if parameter.ndim == 3 and _holds_experts(module) and path.endswith(".experts"):
        return placement.split(source, view)
    is_matrix = leaf == "weight" and parameter.ndim == 2
    if is_matrix and (isinstance(module, nn.Linear) or _is_router(model, path)):
        return {source.removesuffix(".weight"): view}
    return {}


def _holds_experts(module: nn.Module) -> bool:
    stacked = any(parameter.ndim == 3 for parameter in module.parameters(recurse=False))
    return stacked and "expert" in type(module).__name__.lower()


def _reason_to_keep(model: Any, path: str) -> str | None:
    """Return why a module can never be quantized, or None if it is an ordinary linear layer."""
    if _is_router(model, path):
        return "router"
    module = model.get_submodule(path)
    if type(module).forward is nn.Linear.forward:
        return None
    x = module.weight.new_empty(1, 7, module.in_features)
    with suppress(RuntimeError):
        if module(x).shape == (1, 7, module.out_features):
            return None
    return "not one matrix product"


def _is_router(model: Any, path: str) -> bool:
    """Return whether this is a router, or another lone matrix that gates the experts beside it."""
    if ".router." in path:
        return True
    parent = model.get_submodule(path.rpartition(".")[0])
    is_layer = path.rpartition(".")[0].rpartition(".")[2].isdigit()
    beside = [m for name, m in parent.named_children() if _holds_experts(m) or name == "experts"]
    module = model.get_submodule(path)
    if not beside or is_layer or _holds_experts(module):
        return False
    # A gate has at most one output for each expert. Projections to and from the experts' latent
    # space, such as Nemotron 3's, have more.
    is_projection = isinstance(module, nn.Linear) and module.out_features > _count(beside[0])
    return is_router(path) or not is_projection


def _count(experts: nn.Module) -> int:
    stacks = (len(weight) for weight in experts.parameters(recurse=False) if weight.ndim == 3)
    return next(stacks, 0) or len([*experts.children()])
