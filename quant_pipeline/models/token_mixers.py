"""Find the modules of a decoder layer that mix information between tokens, by running them.

These modules are what the role `attention` means in any architecture, whether it uses softmax
attention, linear attention or a state space model.
"""

import re
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from quant_pipeline.models.shrink import shrink_config
from quant_pipeline.models.skeleton import decoder_layers, model_class
from quant_pipeline.models.twin_sizes import VOCABULARY

TOKENS = 8
# A fraction of the first token's own change. It is not zero, because regrouping tokens among
# experts changes the low bits.
TOLERANCE = 1e-4


def without_numbers(name: str) -> str:
    return re.sub(r"\.\d+(?=\.)", ".*", name)


@torch.no_grad()
def find_token_mixers(config: Any) -> set[str]:
    """Return the names, without indices, of all modules in token mixers. No weights are read."""
    small = shrink_config(config)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = model_class(small)._from_config(
            small, dtype=torch.float32, experts_implementation="eager"
        )
        stack, layers = decoder_layers(model.eval())
        # Some classes start their output projections at zero, which would hide everything.
        for weight in layers.parameters():
            if weight.ndim > 1:
                weight.normal_(std=weight.shape[-1] ** -0.5)
        found: set[str] = set()
        for index, layer in enumerate(layers):
            for name, part in layer.named_children():
                probe = partial(_probe, found, f"{stack}.{index}.{name}")
                part.register_forward_hook(probe, with_kwargs=True)
        model(input_ids=torch.randint(3, VOCABULARY, (1, TOKENS)), use_cache=False)
    return found


def _probe(found: set[str], name: str, part: nn.Module, args: Any, kwargs: Any, _: Any) -> None:
    """Change the first token of the part's input, and see whether its later outputs move."""
    leaves, shape = tree_flatten((args, kwargs))
    place = next((i for i, leaf in enumerate(leaves) if _is_sequence(leaf)), None)
    if place is None:
        return
    hidden, outputs = leaves[place], []
    for shift in (0, 1):
        leaves[place] = hidden.clone()
        leaves[place][0, 0] += shift * torch.randn_like(hidden[0, 0])
        args, kwargs = tree_unflatten(leaves, shape)
        outputs.append(tree_flatten(part.forward(*args, **kwargs))[0][0])
    moved = (outputs[1] - outputs[0]).abs()
    if _is_sequence(moved) and moved[0, 1:].max() > TOLERANCE * moved[0, 0].max():
        found.update(without_numbers(inner) for inner, _ in part.named_modules(prefix=name))


def _is_sequence(value: Any) -> bool:
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_float and value.ndim == 3 and value.shape[:2] == (1, TOKENS)
