"""Score a model in memory, or a checkpoint through a plain `from_pretrained`.

The benchmark scores checkpoints with `compare --with`. This scores the same tokens by other code,
as a check on that, and for the rows that have no checkpoint.

transformers can't load some models' quantized experts, and doesn't quantize the others'
activations. So a mixture of experts is instead run from its files, as `check --deep` does.

python -m benchmarks.score WORK [CHECKPOINT]
"""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from benchmarks.protocol import EXPECTED, Protocol
from quant_pipeline.checkpoint.names import experts_name
from quant_pipeline.inspector.numbers.forward_pass import ForwardPass
from quant_pipeline.inspector.numbers.simulation import as_unquantized
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.runtime.arithmetic import NativeArithmetic
from quant_pipeline.runtime.streaming import StreamedModel


@torch.no_grad()
def predict(model: Any, ids: torch.Tensor, device: str) -> torch.Tensor:
    """Return the logits of each next token."""
    # On a CPU without bfloat16 instructions, this gives the same sums several times faster.
    with NativeArithmetic():
        logits = model(ids[None].to(device)).logits
    return logits[0, :-1].cpu()


def prepare(work: Path, protocol: Protocol) -> None:
    """Save the original model's logits, once for the whole benchmark."""
    if (work / EXPECTED).exists():
        return
    windows = torch.tensor(protocol.evaluation_tokens())
    original = AutoModelForCausalLM.from_pretrained(protocol.model).to(protocol.device)
    expected = torch.stack([predict(original, ids, protocol.device) for ids in windows])
    partial = work / f"{EXPECTED}.partial"
    save_file({"logits": expected, "tokens": windows}, partial)
    partial.rename(work / EXPECTED)


def score_model(model: Any, expected: Path, device: str) -> dict[str, float]:
    windows = load_file(expected)["tokens"]
    return score_predictions((predict(model, ids, device) for ids in windows), expected)


@torch.no_grad()
def score_files(checkpoint: StoredCheckpoint, expected: Path, device: str) -> dict[str, float]:
    model = StreamedModel(checkpoint.folder, device, as_unquantized(checkpoint))
    states = ForwardPass(checkpoint, model, load_file(expected)["tokens"]).states
    return score_predictions((one[:-1].cpu() for one in model.log_probabilities(states)), expected)


def score_predictions(predictions: Iterable[torch.Tensor], expected: Path) -> dict[str, float]:
    """Return mean KL(original || model) in nats per token, perplexity and top-1 agreement."""
    stored, measures = load_file(expected), []
    for ids, *logits in zip(stored["tokens"], stored["logits"], predictions, strict=True):
        reference, predicted = (one.float().log_softmax(-1) for one in logits)
        kl = (reference - predicted).mul_(reference.exp()).sum(-1).mean()
        loss = torch.nn.functional.nll_loss(predicted, ids[1:])
        agreement = (predicted.argmax(-1) == reference.argmax(-1)).float().mean()
        measures.append(torch.stack([kl, loss, agreement]))
    kl, loss, agreement = torch.stack(measures).mean(0)
    return {"kl": kl.item(), "perplexity": loss.exp().item(), "top1_agreement": agreement.item()}


def load(checkpoint: Path) -> Any:
    """Load the model and add its online rotations, which vLLM applies and transformers doesn't."""
    from compressed_tensors.transform import TransformConfig, apply_transform_config

    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    quantization = json.loads((checkpoint / "config.json").read_text())["quantization_config"]
    if quantization.get("transform_config"):
        transforms = TransformConfig.model_validate(quantization["transform_config"])
        for group in transforms.config_groups.values():
            group.apply = [location for location in group.apply if location.is_online()]
        apply_transform_config(model, transforms)
    return model


def main(work: Path, checkpoint: Path | None = None) -> None:
    protocol = Protocol(**json.loads((work / "protocol.json").read_text()))
    prepare(work, protocol)
    if checkpoint is not None:
        stored, setting = StoredCheckpoint(checkpoint), (work / EXPECTED, protocol.device)
        if any(map(experts_name, stored.known)):
            score = score_files(stored, *setting)
        else:
            score = score_model(load(checkpoint).to(protocol.device), *setting)
        print(json.dumps(score))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
