"""Learn what a decoder's modules do, by running a small random model of the same class.

The modules that mix information between tokens are what the role `attention` means in any
architecture, whether it uses softmax attention, linear attention or a state space model.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers import GenerationConfig

from quant_pipeline.models.shrink import shrink_config
from quant_pipeline.models.skeleton import decoder_layers, model_class, refusing_bad_config
from quant_pipeline.models.twin_sizes import VOCABULARY

TOKENS = 8
# The lengths for the test of padding. No block of tokens divides the first.
PADDING, PROMPT = 13, 40
# A fraction of the first token's own change. It is not zero, because regrouping tokens among
# experts changes the low bits.
TOLERANCE = 1e-4


def without_numbers(name: str) -> str:
    return re.sub(r"\.\d+(?=\.)", ".*", name)


@refusing_bad_config()
@torch.no_grad()
def find_token_mixers(config: Any) -> set[str]:
    """Return the names, without indices, of all modules in token mixers. No weights are read."""
    with _small_random_model(config) as model:
        stack, layers = decoder_layers(model)
        found: set[str] = set()
        for index, layer in enumerate(layers):
            for name, part in layer.named_children():
                probe = partial(_probe, found, f"{stack}.{index}.{name}")
                part.register_forward_hook(probe, with_kwargs=True)
        model(input_ids=torch.randint(3, VOCABULARY, (1, TOKENS)), use_cache=False)
    return found


@torch.no_grad()
def find_uncalled_linears(config: Any) -> set[str]:
    """Return the names, without indices, of the `nn.Linear` modules that text never goes through.

    Mamba, for example, multiplies by the weight of its `dt_proj` without calling the module.
    """
    with _small_random_model(config) as model, _LinearCalls() as calls:
        model(input_ids=torch.randint(3, VOCABULARY, (1, PROMPT)), use_cache=False)
    weights = {
        name: module.weight.data_ptr()
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and ".experts." not in name
    }
    called = {without_numbers(name) for name in weights if weights[name] in calls.weights}
    return {*map(without_numbers, weights)} - called


class _LinearCalls(TorchFunctionMode):
    """Records the weights of the products that `runtime/layer.py` intercepts."""

    def __init__(self) -> None:
        self.weights: set[int] = set()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (nn.functional.linear, torch.matmul, torch.Tensor.matmul) and len(args) > 1:
            self.weights.add(args[1].data_ptr())
        return function(*args, **(kwargs or {}))


@torch.no_grad()
def ignores_left_padding(config: Any) -> bool:
    """Return whether masked padding before a prompt leaves the model's answer unchanged.

    It doesn't where a token mixer ignores the mask, or pools tokens by their place in the batch.
    """
    with _small_random_model(config) as model:
        tokens = torch.randint(3, VOCABULARY, (1, PADDING + PROMPT))
        mask = (torch.arange(PADDING + PROMPT) >= PADDING).long()[None]
        settings = GenerationConfig(
            max_new_tokens=2, pad_token_id=0, output_logits=True, return_dict_in_generate=True
        )
        padded, alone = (
            torch.cat(
                model.generate(tokens[:, cut:], settings, attention_mask=mask[:, cut:]).logits
            )
            for cut in (0, PADDING)
        )
    return bool((padded - alone).abs().max() <= TOLERANCE * alone.abs().max())


@contextmanager
def _small_random_model(config: Any) -> Iterator[Any]:
    """Yield a shrunken model in float32. Random numbers are seeded within the block."""
    small = shrink_config(config)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = model_class(small)._from_config(
            small, dtype=torch.float32, experts_implementation="eager"
        )
        # Some classes start their output projections at zero, which would hide everything.
        for weight in decoder_layers(model)[1].parameters():
            if weight.ndim > 1:
                weight.normal_(std=weight.shape[-1] ** -0.5)
        yield model.eval()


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
