"""vLLM's real config parser and weight loader, without a GPU. Runs in vLLM's environment.

Each line of stdin is a job, and each gets one line of JSON. Only the kernels are replaced, so
flags, names, shapes and dtypes are tested, and arithmetic is not. It leans on private
interfaces, so the version is pinned in quant_pipeline/serving/vllm_cpu/requirements.txt.
"""

import json
import os
import sys
import tempfile
import traceback
from unittest.mock import MagicMock

import torch


def replace_kernels():
    os.environ |= {
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_PLUGINS": "",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    # Qwen3.5's module imports these for images and video. They need torchvision.
    for name in ("qwen2_vl.image_processing_qwen2_vl", "qwen3_vl.video_processing_qwen3_vl"):
        sys.modules[f"transformers.models.{name}"] = MagicMock()

    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.check_and_update_config = classmethod(lambda cls, config: None)

    from vllm import _custom_ops, logger
    from vllm.model_executor.models import registry
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    # Its kernels for an fp8 cache need AVX-512, but none is run.
    CPUAttentionBackend.supports_kv_cache_dtype = classmethod(lambda cls, dtype: True)
    registry._run_in_subprocess = lambda inspect: inspect()
    _custom_ops.scaled_fp8_quant = lambda x, scale: ((x / scale).to(torch.float8_e4m3fn), scale)
    # Every checkpoint must get its own warnings.
    logger._print_warning_once = logger._print_warning_once.__wrapped__

    import vllm.model_executor.layers.quantization.modelopt  # noqa: F401
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors

    # vLLM takes W4A8 only on an H100.
    config = compressed_tensors.CompressedTensorsConfig
    config._is_fp8_w4a8_sm90 = staticmethod(config._is_fp8_w4a8)

    def any_kernel(*_, **__):
        kernel = MagicMock(__name__="kernel")
        kernel.input_quant_key.return_value = None
        return kernel

    for module in [m for name, m in sys.modules.items() if name.startswith("vllm.model_executor")]:
        for name in list(vars(module)):
            if name.startswith(("init_", "choose_")) and name.endswith("_linear_kernel"):
                setattr(module, name, any_kernel)
            elif name.startswith("select_") and name.endswith("_moe_backend"):
                setattr(module, name, lambda *_, **__: (any_kernel(), any_kernel()))


def load(flags):
    """Load rank 0 of what `vllm serve FLAGS` would, and return the quantized modules' names."""
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.utils.torch_utils import set_default_torch_dtype

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(exit_on_error=False))
    extra = ["--enforce-eager", "--skip-tokenizer-init", "--language-model-only"]
    config = EngineArgs.from_cli_args(parser.parse_args([*flags, *extra])).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        if not torch.distributed.is_initialized():
            # Without a model, the groups include the experts' one, which a later job may need.
            with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(VllmConfig()):
                distributed.init_distributed_environment(1, 0, f"file://{folder}/s", 0, "gloo")
                distributed.ensure_model_parallel_initialized(1, 1)
        # Loading is local to a rank, so the others need not exist.
        distributed.get_tp_group().world_size = config.parallel_config.tensor_parallel_size
        model = initialize_model(config)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
        quantized = []
        for name, module in model.named_modules():
            method = getattr(module, "quant_method", None)
            if method is None or "Unquantized" in type(method).__name__:
                continue
            quantized.append(name)
            if isinstance(module, LinearBase) or isinstance(method, BaseKVCacheMethod):
                method.process_weights_after_loading(module)
    return quantized


def main():
    """vLLM logs to stdout, so the replies take a descriptor of their own."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    replace_kernels()
    for line in sys.stdin:
        reply = {"error": None, "quantized": []}
        try:
            reply["quantized"] = load(json.loads(line))
        except Exception:
            reply["error"] = traceback.format_exc(limit=-4)
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    main()
