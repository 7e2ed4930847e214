"""Have TensorRT-LLM parse a checkpoint's config and map its weights. Runs in its environment.

The linear layers' loaders need CUDA, so no model is built. This has never run on the real wheel,
so it blames the checkpoint only for an error that goes away without quantization.
"""

import json
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from typing import Any

LIMIT = "Only TensorRT-LLM's config parser and weight mapper ran. No model class was built."


def parse(job: dict[str, Any]) -> Any:
    from tensorrt_llm._torch.model_config import ModelConfig
    from tensorrt_llm.mapping import Mapping

    mapping = Mapping(world_size=job["tp"], tp_size=job["tp"])
    return ModelConfig.from_pretrained(job["model"], job["trust_remote_code"], mapping=mapping)


def map_weights(config: Any, architecture: str, weights: dict[str, Any]) -> None:
    from tensorrt_llm._torch.models.checkpoints.auto_mapper import AutoCheckpointMapper

    mapper = AutoCheckpointMapper.get("HF", architecture)
    model = SimpleNamespace(model_config=config, config=config.pretrained_config)
    mapper.init_model_and_config(model, config)
    # The default mapper renames nothing before the layers' loaders get the weights.
    if type(mapper) is not type(AutoCheckpointMapper.get("HF")):
        mapper.preprocess_weights(dict(weights))


def raised(subject: str, error: Exception) -> dict[str, Any]:
    """Report an error as a fault, or raise it again if it comes from the lack of a GPU."""
    traceback.print_exception(error)
    if any(word in str(error).lower() for word in ("cuda", "driver", "nvml")):
        raise error
    message = f"It raised {type(error).__name__}: {str(error)[:300]}."
    return {"faults": [{"kind": "raised", "subject": subject, "message": message}]}


def judge(job: dict[str, Any]) -> dict[str, Any]:
    from safetensors.torch import load_file

    try:
        config = parse(job)
    except (AssertionError, KeyError, ValueError) as error:
        if not any("quant" in frame.name for frame in traceback.extract_tb(error.__traceback__)):
            raise
        return raised("quantization_config", error)
    files = sorted(Path(job["model"]).glob("*.safetensors"))
    weights = {name: tensor for file in files for name, tensor in load_file(file).items()}
    quantized = {name.rpartition(".")[0] for name in weights if ".weight_scale" in name}
    if quantized and config.quant_config.quant_algo is None:
        message = "It finds no quantization in the config, and would ignore the scales."
        return {"faults": [{"kind": "unused", "subject": min(quantized), "message": message}]}
    architecture = config.pretrained_config.architectures[0]
    # A multimodal class gives its mapper the language model's config.
    config.pretrained_config = config.pretrained_config.get_text_config()
    plain = {name: weights[name] for name in weights if name.rpartition(".")[0] not in quantized}
    map_weights(config, architecture, plain)
    try:
        map_weights(config, architecture, weights)
    except Exception as error:
        return raised(architecture, error)
    return {"doubts": [LIMIT]}


if __name__ == "__main__":
    print("\nprobe result:", json.dumps(judge(json.loads(sys.argv[1]))), flush=True)
