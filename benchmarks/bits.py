"""Count the bits per weight that any tool's checkpoint stores, from its tensors' sizes.

python -m benchmarks.bits MODEL CHECKPOINT
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM


def bits_in_files(original: str, checkpoint: Path) -> float:
    """Return the bits per weight that the files store for the decoder's linear layers."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(original))
    weights = {
        name: module.weight.numel()
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings()
    }
    experts = sum(weight.numel() for weight in model.parameters() if weight.ndim == 3)
    size = sum(
        tensor.nbytes
        for file in checkpoint.glob("*.safetensors")
        for name, tensor in load_file(file).items()
        if (name.rpartition(".")[0] in weights or ".experts." in name)
        and not name.endswith(".bias")
    )
    return 8 * size / (sum(weights.values()) + experts)


if __name__ == "__main__":
    print(bits_in_files(sys.argv[1], Path(sys.argv[2])))
