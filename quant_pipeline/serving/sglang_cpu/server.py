"""Fit SGLang's processes to a CPU, and give its model the kernels of this plugin."""

import ctypes
import importlib
import multiprocessing
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.distributed import bootstrap
from sglang.srt.entrypoints import engine, http_server
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.model_executor import model_runner
from sglang.srt.model_loader import loader

from quant_pipeline.serving import torch_kernels
from quant_pipeline.serving.sglang_cpu import experts, linears, shims
from quant_pipeline.serving.torch_kernels import NotEmulatedError


def prepare_layers(model: Any, device: Any) -> None:
    """Hand each loaded layer to its kernel. This takes the place of SGLang's own last pass."""
    for layer, method in list(loader._modules_with_quant_method(model)):
        if isinstance(layer, FusedMoE):
            experts.prepare(layer)
        elif linears.is_quantized(layer):
            linears.prepare(layer)
        else:
            method.process_weights_after_loading(layer)
    experts.leave_scaling_to_blocks(model)


def leaving_faults_to_the_probe(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a step of loading that the loader probe has already run, on SGLang's CUDA branches."""

    def guarded(*args: Any, **options: Any) -> Any:
        try:
            return step(*args, **options)
        except Exception as error:
            raise NotEmulatedError(f"loading this model off CUDA, which gave {error!r}") from error

    return guarded


def refuse_tensors(stand_in: Any, *args: Any, **options: Any) -> Any:
    """Call a stand-in. As a kernel it would leave its output unwritten, and give wrong numbers."""
    if any(isinstance(value, torch.Tensor) for value in (*args, *options.values())):
        raise NotEmulatedError(f"the kernel {stand_in.__name__}")
    return _call_stand_in(stand_in, *args, **options)


def configure_and_fork(args: Any, configure: Any = engine._set_envs_and_config) -> None:
    """Fork the scheduler and the detokenizer. Spawned, each would import SGLang again."""
    configure(args)
    multiprocessing.set_start_method("fork", force=True)
    # The HTTP server sets this switch and the scheduler reads it, so it lives in shared memory.
    torch_kernels.rounds_inputs = multiprocessing.RawValue(ctypes.c_bool, True)


@http_server.app.post("/stop_rounding")
def stop_rounding() -> None:
    """Turn off activation quantization in linear layers."""
    torch_kernels.rounds_inputs.value = False


def meet_in_a_file(**_: Any) -> str:
    """Name the distributed group's store. Torch's TCP store would listen on every interface."""
    return f"file://{tempfile.mkdtemp(prefix='sglang-')}/group"


for name in ("attention", "elementwise", "state_space"):
    importlib.import_module(f"{__package__}.{name}")
_StandIn = type(shims.stand_in("kernel"))
_call_stand_in, _StandIn.__call__ = _StandIn.__call__, refuse_tensors
loader.DefaultModelLoader.postprocess_weights = staticmethod(prepare_layers)
loader._initialize_model = leaving_faults_to_the_probe(loader._initialize_model)
loader.DefaultModelLoader.load_weights_only = staticmethod(
    leaving_faults_to_the_probe(loader.DefaultModelLoader.load_weights_only)
)
engine._set_envs_and_config = configure_and_fork
bootstrap._resolve_dist_init_method = meet_in_a_file
# These bind threads and pad shapes for SGLang's own CPU kernels.
model_runner.adjust_config_with_unaligned_cpu_tp = lambda config, *_: config
bootstrap._bind_threads_if_cpu = bootstrap._init_cpu_threads_env = lambda **_: None
