"""The embedded engine's own side: a user's few lines of transformers, answering calls."""

import gc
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

from quant_pipeline.models.skeleton import trusting_remote_code
from quant_pipeline.models.source import load_whole
from quant_pipeline.runtime.arithmetic import NativeArithmetic, is_emulated
from quant_pipeline.runtime.images import Images, on_device
from quant_pipeline.serving.embedded.fp4_table import look_up_fp4_roundings

# For so few, widening a matrix takes longer than multiplying by it in an emulated dtype.
FEW_TOKENS = 4


class StrictArithmetic(NativeArithmetic):
    """Widening both sides would hide the very clash of dtypes that users would meet."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and len(args) > 1:
            x, weight = args[:2]
            decoding = x.dtype == torch.bfloat16 and x.shape[:-1].numel() <= FEW_TOKENS
            if decoding or x.dtype != weight.dtype:
                return func(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)


class Worker:
    """Tensors that a method returns are sent as raw rows, after their dtype and shape."""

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
        """With no options, this is a bare `from_pretrained`. No `loader` decodes the folder first.

        The images in `dataset` go through the folder's own processor.
        """
        self.model = None
        gc.collect()
        if device != "cpu":
            torch.cuda.empty_cache()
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
        """The greedy answer about a sequence's first image. `generate` has set where it ends."""
        assert self.images
        prompt = self.images.processor(self.images.question(torch.tensor(tokens)))
        inputs = {k: on_device(v, self.model.device, self.model.dtype) for k, v in prompt.items()}
        output = self.model.generate(**inputs, max_new_tokens=length)
        return output[0, prompt["input_ids"].shape[1] :].tolist()

    def stop_rounding(self) -> None:
        """From now on, activations and the cache keep their precision."""
        self.model.apply(disable_quantization)

    def generate(self, prompts: list[list[int]], length: int) -> list[list[int]]:
        """Greedy answers, each cut at the end of its turn."""
        ends = self.model.generation_config.eos_token_id
        ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
        padding = ends[0] if ends else 0
        width = max(map(len, prompts))
        tokens = [[padding] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        self.model.generation_config = GenerationConfig(
            max_new_tokens=length, eos_token_id=ends or None, pad_token_id=padding
        )
        output = self.model.generate(
            torch.tensor(tokens, device=self.model.device),
            attention_mask=torch.tensor(mask, device=self.model.device),
        )
        return [
            answer[: next((i for i, token in enumerate(answer) if token in ends), length)]
            for answer in output[:, width:].tolist()
        ]

    def call(self, method: str, arguments: dict[str, Any]) -> Any:
        """Intercepting every torch call has a cost, so do it only where the dtype is emulated."""
        running = method in ("forward", "generate", "describe")
        slow = running and is_emulated(self.model.get_input_embeddings().weight)
        with StrictArithmetic() if slow else nullcontext():
            return getattr(self, method)(**arguments)


def _apply_online_transforms(model: Any, folder: Path) -> None:
    """`from_pretrained` ignores these. Transforms of weights are in the files already."""
    config = json.loads((folder / "config.json").read_bytes())
    if declared := (config.get("quantization_config") or {}).get("transform_config"):
        transforms = TransformConfig.model_validate(declared)
        for scheme in transforms.config_groups.values():
            scheme.apply = [step for step in scheme.apply if step.is_online()]
        apply_transform_config(model, transforms)


def answer_calls(connection: Connection) -> None:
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
