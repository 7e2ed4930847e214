"""Start one tensor-parallel rank as SGLang's scheduler does, as far as loading its model."""

import functools
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from sglang.srt import models
from sglang.srt.configs import model_execution as execution
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization.fp4_utils import initialize_fp4_gemm_config
from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
from sglang.srt.model_loader import loader
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.runtime_context import SpawnRanks, install_model_execution_configs, publish
from sglang.srt.server_args import prepare_server_args
from torch import Tensor, nn
from torch.testing._internal.distributed.fake_pg import FakeStore

from quant_pipeline.serving.sglang_cpu.probe.tracing import Tracer

MTP_FLAGS = ["--speculative-algorithm", "NEXTN"]


def load(flags: list[str], rank: int, mtp: bool, tracer: Tracer) -> nn.Module | None:
    """Load the model or its MTP layer. Return None if SGLang has no class for that MTP layer.

    This changes SGLang's global state, so a process can call it only once.
    """
    args = prepare_server_args([*flags, *MTP_FLAGS * mtp])
    args.resolve_once()
    publish(args, role="scheduler", ranks=SpawnRanks(world_rank=rank, gpu_id=rank))
    _join_absent_ranks(args.tp_size, rank)
    initialize_dp_attention(args)
    initialize_moe_config()
    initialize_fp8_gemm_config()
    initialize_fp4_gemm_config()

    role = execution.ModelRole.DRAFT if mtp else execution.ModelRole.TARGET
    configs = {execution.ModelRole.TARGET: ModelConfig.from_server_args(args)}
    if mtp:
        configs[role] = ModelConfig.from_server_args(args, is_draft_model=True)
        if len({config.hf_config.architectures[0] for config in configs.values()}) == 1:
            return None
    _import_class(configs[role].hf_config.architectures[0])
    install_model_execution_configs(execution.resolve_model_execution_configs(configs))

    def traced_weights(*args: Any) -> Iterator[tuple[str, Tensor]]:
        tracer.is_loading = True
        weights = all_weights(*args)
        while entry := _untraced(next, weights, None):
            tracer.read_from_file(*entry)
            yield entry

    all_weights = loader.DefaultModelLoader._get_all_weights
    loader.DefaultModelLoader._get_all_weights = traced_weights
    loader.DefaultModelLoader.postprocess_weights = staticmethod(lambda *_: None)
    with execution.model_role_scope(role), tracer:
        chosen = loader.get_model_loader(LoadConfig(tp_rank=rank), configs[role])
        return chosen.load_model(model_config=configs[role], device_config=DeviceConfig("cpu"))


def _import_class(name: str) -> None:
    """Raise if SGLang's own class can't be imported, as it would quietly use transformers'."""
    if ModelRegistry.is_arch_supported(name):
        return
    for file in Path(models.__path__[0]).glob("*.py"):
        if f"class {name}(" in file.read_text():
            try:
                importlib.import_module(f"{models.__name__}.{file.stem}")
            except Exception as error:
                raise ImportError(error) from error


def _untraced(function: Any, *args: Any) -> Any:
    with torch.utils._python_dispatch._disable_current_modes():
        return function(*args)


def _join_absent_ranks(size: int, rank: int) -> None:
    """Form the process groups with torch's fake backend, which needs no other process."""
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    new_group = torch.distributed.new_group
    torch.distributed.new_group = lambda ranks, **_: new_group(ranks)  # type: ignore[assignment, misc]
    create = parallel_state.GroupCoordinator.__init__

    @functools.wraps(create)
    def without_communicators(group: Any, **options: Any) -> None:
        create(
            group,
            **{
                name: False if name.startswith("use_") else value for name, value in options.items()
            },
        )

    parallel_state.GroupCoordinator.__init__ = without_communicators
    parallel_state.init_distributed_environment(size, rank, "unused", rank, "fake")
    parallel_state.initialize_model_parallel(backend="fake")
