"""The embedded engine's worker, which loads and runs a model as a user of transformers would."""

import json
import os
import traceback
import warnings
from contextlib import nullcontext
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import transformers
import transformers.modeling_utils
from compressed_tensors.quantization import disable_quantization
from compressed_tensors.transform import TransformConfig, apply_transform_config
from transformers import GenerationConfig

from quant_pipeline.devices.attempts import release_cached_memory
from quant_pipeline.devices.current import make_current
from quant_pipeline.models.reference_kernels import use_reference_kernels
from quant_pipeline.models.skeleton import trusting_remote_code
from quant_pipeline.models.source import load_whole
from quant_pipeline.runtime.arithmetic import NativeArithmetic, is_emulated
from quant_pipeline.runtime.images import Images, on_device
from quant_pipeline.serving.embedded.fp4_table import look_up_fp4_roundings

# For this few tokens, upcasting a weight to float32 takes longer than an emulated bfloat16 matmul.
FEW_TOKENS = 4


class StrictArithmetic(NativeArithmetic):
    """Upcast matmuls for speed, but not mismatched dtypes, which must fail as they do for users."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and len(args) > 1:
            x, weight = args[:2]
            decoding = x.dtype == torch.bfloat16 and x.shape[:-1].numel() <= FEW_TOKENS
            if decoding or x.dtype != weight.dtype:
                return func(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)


class Worker:
    """The methods that the pipeline calls. A returned tensor is sent as dtype, shape and rows."""

    model: Any = None
    images: Images | None = None

    def start(self, threads: int) -> int:
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        look_up_fp4_roundings()
        for harmless in (DeprecationWarning, FutureWarning):
            warnings.simplefilter("ignore", harmless)
        return os.getpid()

    def load(
        self,
        loader: str | None,
        folder: str,
        device: str,
        dataset: str | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Load a model with a plain `from_pretrained`, and report missing and unexpected tensors.

        `loader` names the transformers class. If it is None, a pre-quantized source is dequantized
        first. The images in `dataset` go through the folder's own processor.
        """
        self.model = None
        make_current(device)
        release_cached_memory()
        use_reference_kernels()
        if device != "cpu":
            options["device_map"] = device
        with trusting_remote_code(options.get("trust_remote_code", False)):
            load = getattr(transformers, loader).from_pretrained if loader else load_whole
            self.model, report = load(Path(folder), output_loading_info=True, **options)
            self.images = Images(Path(folder), Path(dataset)) if dataset else None
        _apply_online_transforms(self.model, Path(folder))
        return {
            "model_class": type(self.model).__name__,
            "dtype": str(self.model.dtype).removeprefix("torch."),
            "missing": sorted(report["missing_keys"]),
            "unexpected": sorted(report["unexpected_keys"]),
        }

    def forward(self, tokens: list[int]) -> torch.Tensor:
        ids, device, images = torch.tensor(tokens), self.model.device, {}
        if self.images and ids in self.images:
            images = self.images.inputs(ids, device, self.model.dtype)
        return self.model(ids[None].to(device), **images).logits[0]

    def describe(self, tokens: list[int], length: int) -> list[int]:
        """Greedily answer a question about a sequence's first image.

        Call `generate` first, because it sets the stop tokens.
        """
        assert self.images
        prompt = self.images.processor(self.images.question(torch.tensor(tokens)))
        inputs = {k: on_device(v, self.model.device, self.model.dtype) for k, v in prompt.items()}
        output = self.model.generate(**inputs, max_new_tokens=length)
        return output[0, prompt["input_ids"].shape[1] :].tolist()

    def stop_rounding(self) -> None:
        """Turn off activation and KV cache quantization for all later calls."""
        self.model.apply(disable_quantization)

    def generate(self, prompts: list[list[int]], length: int) -> list[list[int]]:
        """Return a greedy answer to each prompt, cut before its first stop token."""
        stop_tokens = self.model.generation_config.eos_token_id
        stop_tokens = (
            stop_tokens
            if isinstance(stop_tokens, list)
            else []
            if stop_tokens is None
            else [stop_tokens]
        )
        padding = stop_tokens[0] if stop_tokens else 0
        width = max(map(len, prompts))
        tokens = [[padding] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        self.model.generation_config = GenerationConfig(
            max_new_tokens=length, eos_token_id=stop_tokens or None, pad_token_id=padding
        )
        output = self.model.generate(
            torch.tensor(tokens, device=self.model.device),
            attention_mask=torch.tensor(mask, device=self.model.device),
        )
        return [
            answer[: next((i for i, token in enumerate(answer) if token in stop_tokens), length)]
            for answer in output[:, width:].tolist()
        ]

    def call(self, method: str, arguments: dict[str, Any]) -> Any:
        """Call a method, intercepting torch calls (which is slow) only if the dtype is emulated."""
        running = method in ("forward", "generate", "describe")
        slow = running and is_emulated(self.model.get_input_embeddings().weight)
        with StrictArithmetic() if slow else nullcontext():
            return getattr(self, method)(**arguments)


def _apply_online_transforms(model: Any, folder: Path) -> None:
    """Apply the config's online rotations, which `from_pretrained` ignores.

    Transforms of weights are skipped, because the stored weights already include them.
    """
    config = json.loads((folder / "config.json").read_bytes())
    if declared := (config.get("quantization_config") or {}).get("transform_config"):
        transforms = TransformConfig.model_validate(declared)
        for scheme in transforms.config_groups.values():
            scheme.apply = [step for step in scheme.apply if step.is_online()]
        apply_transform_config(model, transforms)


def answer_calls(connection: Connection) -> None:
    """Answer JSON calls until the connection closes. This is the fresh process's entry point."""
    worker = Worker()
    while True:
        method, arguments = json.loads(connection.recv_bytes())
        rows: Any = ()
        try:
            reply = {"result": worker.call(method, arguments)}
            if isinstance(tensor := reply["result"], torch.Tensor):
                reply = {"result": [str(tensor.dtype).removeprefix("torch."), *tensor.shape]}
                rows = tensor.cpu().contiguous().view(torch.uint8).numpy()
        except Exception as error:
            traceback.print_exc()
            reply = {"error": f"{type(error).__name__}: {' '.join(str(error).split())}"[:500]}
        connection.send_bytes(json.dumps(reply).encode())
        for row in rows:
            connection.send_bytes(row)
