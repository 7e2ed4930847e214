"""Helpers to run dequantized weights as an engine would, on a short fixed probe text."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from quant_pipeline.checkpoint.files import read_tensor
from quant_pipeline.formats.rounding import round_inputs
from quant_pipeline.inspector.files.against_source import logical_shapes
from quant_pipeline.inspector.files.kv_cache import attention_modules
from quant_pipeline.inspector.numbers.reader import (
    LinearInputs,
    read_cache_scales,
    read_inputs,
    read_linear,
    read_linears,
)
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.runtime.driver import run_model
from quant_pipeline.runtime.images import Images
from quant_pipeline.runtime.layer import Head, HiddenStates, Layer, Overlay, Transform
from quant_pipeline.runtime.lazy import LazyTensors, Stackable
from quant_pipeline.runtime.rtn import rtn_head, rtn_overlay
from quant_pipeline.runtime.streaming import StreamedModel

PROBE_SEQUENCES = 2
PROBE_TEXT = """\
The river rises in the hills to the north of the town and flows south for about forty miles \
before it reaches the sea. In the nineteenth century it was used to carry coal and timber, and a \
number of mills were built along its banks. Most of them closed after the railway opened in 1862. \
Today the valley is known for its apple orchards, and the old towpath is popular with walkers. \
The water is clean enough for salmon, which return every autumn to lay their eggs.

To find the average of a list of numbers, add them up and divide by how many there are. For \
example, the average of 2, 4 and 9 is 15 / 3 = 5. In Python, you can write it like this:

def average(numbers):
    if not numbers:
        raise ValueError("The list is empty.")
    return sum(numbers) / len(numbers)

"Are you sure that it works?" she asked. He said that he had tested it twice, and that he would \
be happy to show her the results in the morning, if she had the time to look at them.
"""


def probe_tokens(model: StreamedModel, length: int) -> Tensor:
    """Tokenize the probe text, or return seeded random ids if there is no fast tokenizer."""
    vocabulary = model.skeleton.get_input_embeddings().num_embeddings
    count = PROBE_SEQUENCES * length
    if ids := [token for token in _encode(model.folder / "tokenizer.json") if token < vocabulary]:
        return torch.tensor(ids * math.ceil(count / len(ids)))[:count].view(-1, length)
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocabulary, (PROBE_SEQUENCES, length), generator=generator)


def _encode(file: Path) -> list[int]:
    try:
        return Tokenizer.from_file(str(file)).encode(PROBE_TEXT).ids
    except Exception:  # The library raises plain Exceptions, for an absent file too.
        return []


def as_unquantized(checkpoint: StoredCheckpoint) -> LazyTensors:
    """Return the checkpoint as an unquantized model's tensors, each dequantized on demand."""

    def decode(name: str) -> Tensor:
        if (linear := name.removesuffix(".weight")) in checkpoint.known:
            return read_linear(checkpoint, linear).effective_weight()
        return read_tensor(checkpoint.headers[name])

    return LazyTensors({name: partial(decode, name) for name in logical_shapes(checkpoint)})


def read_layer(checkpoint: StoredCheckpoint, index: int, device: str) -> dict[str, LinearInputs]:
    """Read what each quantized linear layer of a decoder layer does to its input."""
    names = checkpoint.names_by_layer.get(index, ())
    return {
        name: read_inputs(checkpoint, name, device) for name in names if name in checkpoint.known
    }


def layer_overlay(
    checkpoint: StoredCheckpoint,
    index: int,
    linears: Mapping[str, LinearInputs],
    device: str = "cpu",
) -> Overlay:
    """Build the overlay of a layer's weights, activation quantization and KV cache scales.

    Each weight is dequantized when it is used, because a whole layer's in float32 may not fit.
    """

    def weight(name: str) -> Tensor:
        return read_linear(checkpoint, name, device).weight

    def stack(names: list[str]) -> Tensor:
        return read_linears(checkpoint, names, device)[0]

    # Layers that treat their inputs alike share a transform, so that it runs once for all of them.
    shared: dict[object, Transform] = {}
    weights, transforms = {}, {}
    for name, linear in linears.items():
        scale = None if linear.input_scale is None else linear.input_scale.item()
        alike = linear.scheme.inputs, scale, linear.rotation, id(linear.pre_quant_scale)
        transforms[name] = shared.setdefault(alike, partial(linear_input, linear))
        weights[f"{name}.weight"] = Stackable(weight, stack, name, checkpoint.dimensions(name))
    cached = attention_modules(checkpoint, index) if checkpoint.declared.kv_cache == "fp8" else []
    cache_scales = {name: read_cache_scales(checkpoint, name) for name in cached}
    return Overlay(LazyTensors(weights), transforms, cache_scales)


def run_checkpoint(
    checkpoint: StoredCheckpoint, tokens: Tensor, device: str, images: Images | None = None
) -> tuple[StreamedModel, HiddenStates]:
    """Run a checkpoint as its config declares. Return it and its last hidden states."""
    if not checkpoint.method:
        model = StreamedModel(checkpoint.folder, device, images=images)
        return model, run_model(model, tokens)
    model = StreamedModel(checkpoint.folder, device, as_unquantized(checkpoint), images)

    def overlays(index: int) -> Overlay:
        return layer_overlay(checkpoint, index, read_layer(checkpoint, index, device), device)

    states = run_model(model, tokens, overlays)
    if name := checkpoint.quantized_head:
        weight = read_linear(checkpoint, name).weight.to(model.inventory.dtype)
        inputs = partial(linear_input, read_inputs(checkpoint, name, device))
        states = replace(states, head=Head(weight.to(device), inputs))
    return model, states


def linear_input(linear: LinearInputs, x: Tensor) -> Tensor:
    return round_inputs(linear.prepare(x), linear.scheme.inputs, linear.input_scale)


def rounded_like(checkpoint: StoredCheckpoint, layer: Layer, activations: bool) -> Overlay:
    """Quantize a layer of the source with RTN, in the checkpoint's schemes."""
    known = checkpoint.known
    schemes = {lin.name: known[lin.name][1] for lin in layer.linears if lin.name in known}
    if not activations:
        schemes = {name: replace(scheme, inputs=None) for name, scheme in schemes.items()}
    overlay = rtn_overlay(layer, schemes, {})
    if activations and checkpoint.declared.kv_cache == "fp8":
        one = torch.ones(())
        overlay.cache_scales.update(
            dict.fromkeys(attention_modules(checkpoint, layer.index), (one, one))
        )
    return overlay


def head_rounded_like(checkpoint: StoredCheckpoint, model: StreamedModel) -> Head | None:
    """Quantize the source's head with RTN, or return None if the checkpoint's is unquantized."""
    if (name := checkpoint.quantized_head) is None:
        return None
    scheme = replace(checkpoint.known[name][1], inputs=None)
    return rtn_head(model.weight(model.inventory.head), scheme)


def token_error(expected: Tensor, actual: Tensor) -> float:
    """Return the median relative error over tokens, which a few outliers can't distort."""
    expected, actual = expected.float(), actual.float()
    if expected.shape != actual.shape or not actual.isfinite().all():
        return math.inf
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)
    return errors.median().item() if errors.numel() else 0.0


def hidden_states(states: HiddenStates) -> Tensor:
    return torch.cat([batch.hidden for batch in states])
