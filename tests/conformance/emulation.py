"""The emulated engines, as launchers, and the faults that they must catch."""

import os
import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
import transformers
from safetensors.torch import load_file

from quant_pipeline.serving.launcher import Launcher
from quant_pipeline.serving.server import EMULATION, QUIET
from tests.conformance.released_models import build_released_model
from tests.loadtest.exports import make_export, scale_weights
from tests.tiny_models import build_tiny_model

ENVIRONMENT = Path(__file__).parents[2] / ".venv-engine-vllm-cpu"
ENVIRONMENTS = {"vllm": ENVIRONMENT, "sglang": ENVIRONMENT.with_name(".venv-engine-sglang-cpu")}
CACHES = ("VLLM_CACHE_ROOT", "SGLANG_CACHE_DIR")

# What the published configs of these classes say, and their defaults don't. vLLM ignores the
# sliding windows that the tests' usual Qwen3 has.
AS_PUBLISHED = {
    "qwen3": {"use_sliding_window": False, "layer_types": ["full_attention"]},
    "qwen3_5": {"full_attention_interval": 2},
    "qwen3_next": {"full_attention_interval": 2},
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
    "granitemoehybrid": {"num_local_experts": 0, "layer_types": ["mamba", "attention"]},
}


def tiny_model(architecture, folder, **options):
    return build_tiny_model(architecture, folder, **AS_PUBLISHED.get(architecture, {}) | options)


def emulate(launcher, folder, architecture, format, fault=None, seed=0, engine="vllm", **options):
    """The load test's outcome for a tiny export, which no check of its files has seen."""
    if architecture.startswith("released "):
        source = build_released_model(architecture.split()[1], folder / "source")
    else:
        source = tiny_model(architecture, folder / "source", seed=seed)
    export = make_export(source, folder, format, engine=[engine], **options)
    if fault:
        edits = faults(load_file(source / "model.safetensors"))[fault]
        export = export.damaged(folder / "damaged", **edits)
        # An engine goes by config.json, and an edit there alone would set the two configs at odds.
        (export.checkpoint / "hf_quant_config.json").unlink(missing_ok=True)
    return export.load_test(folder / "logs", {engine: launcher})


@contextmanager
def quick_server(engine):
    with tempfile.TemporaryDirectory() as folder:
        forker = Path(__file__).with_name("forker.py")
        words = (
            str(ENVIRONMENTS[engine] / "bin/python"),
            "-P",
            str(forker),
            engine,
            f"{folder}/socket",
        )
        variables = os.environ | QUIET | EMULATION | dict.fromkeys(CACHES, folder)
        with subprocess.Popen(words, env=variables, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert "ready\n" in process.stdout
                yield Launcher(prefix=words)
            finally:
                process.kill()


def listening_hosts():
    """The addresses on which this process's descendants listen."""
    return {
        connection.laddr.ip
        for process in psutil.Process().children(recursive=True)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }


def assert_matches_transformers(source, prompts, scores, generated, generated_scores):
    """Check a server's log probabilities of prompts, and of the tokens that it generated."""
    tokens, length = torch.cat([prompts, generated], 1), prompts.shape[1] - 1
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager"
    )
    expected = model(tokens).logits[:, :-1].log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
    assert (expected[:, :length] - scores).abs().median() < 0.03
    assert (expected[:, length:] - generated_scores).abs().median() < 0.03


def swap_gate_and_up(tensors):
    for gate in [name for name in tensors if re.search(r"layers\.0\..*gate_proj", name)]:
        up = gate.replace("gate_proj", "up_proj")
        tensors[gate], tensors[up] = tensors[up], tensors[gate]


def drop(module):
    def edit(tensors):
        for name in [name for name in tensors if name.startswith(f"{module}.")]:
            del tensors[name]

    return edit


def leave_unquantized(module, weight):
    def restore(tensors):
        drop(module)(tensors)
        tensors[f"{module}.weight"] = weight

    def ignore(config):
        config["quantization_config"]["ignore"].append(module)

    return {"tensors": restore, "config": ignore}


def faults(source_tensors):
    """Edits of an export by name, as `Export.damaged` takes them."""
    key = "model.layers.1.self_attn.k_proj"
    edits = {
        "scale doubled": {"tensors": scale_weights("model.layers.1.self_attn.o_proj", 2)},
        "gate and up swapped": {"tensors": swap_gate_and_up},
        "fused member unquantized": leave_unquantized(key, source_tensors[f"{key}.weight"]),
    }
    if any(".experts." in name for name in source_tensors):
        edits["expert dropped"] = {"tensors": drop("model.layers.1.mlp.experts.2")}
    return edits
