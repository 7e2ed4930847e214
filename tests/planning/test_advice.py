"""Every choice that a refusal offers is followed, as it is printed, and must be accepted."""

import random
import re
from itertools import product

import pytest

from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.devices import gpus
from quant_pipeline.engines.advice import Conflict
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS
from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.planning.bits import refuse_impossible_budget
from quant_pipeline.planning.feasibility import assess, select
from quant_pipeline.preflight.mistakes import refuse_mistakes
from quant_pipeline.preflight.servers import refuse_unservable_here, server_shortages
from quant_pipeline.schema.request import Request
from quant_pipeline.serving import selection
from quant_pipeline.serving.launcher import Installation, Launcher
from tests.preflight.rehearsal.helpers import LLAMA_8B, LLAMA_70B, QWEN3_235B, config_only, request

ENGINES = "transformers vllm trtllm sglang transformers,trtllm trtllm,sglang vllm,sglang"
BUDGETS = ({}, {"bits": 6}, {"bits": 10}, {"max_kl": 0.1})
EXTRAS = ({}, {"rotate": 32}, {"kv_cache": "fp8"}, {"tp": 4}, {"exclude": ["layers.0"]})


def followed(wanted, fix):
    """The request, changed in each way that the advice's first sentence offers."""
    for choice in re.match(r"Use (.*?)\.( |$)", fix)[1].split("; or "):
        options = {}
        for part in choice.split(" with "):
            name, values = re.search(r"--([\w-]+) ?(?:out of )?(.*)", part).groups()
            name = name.replace("-", "_")
            bare = [Request.model_fields[name].default if part.startswith("no ") else True]
            options[name] = re.split(", | or ", values) if values else bare
        for values in product(*options.values()):
            yield Request(**wanted.model_dump() | dict(zip(options, values, strict=True)))


@pytest.mark.parametrize("model", [LLAMA_8B, QWEN3_235B | {"num_experts": 8}])
def test_following_the_advice_gets_the_request_accepted(tmp_path, model):
    folder = config_only(tmp_path, model, num_hidden_layers=2, intermediate_size=96)
    config, inventory = read_config(folder), take_inventory(folder)
    cases = product(FORMATS, ENGINES.split(), (None, "t4", "a100", "h100", "b200"), BUDGETS, EXTRAS)
    causes = set()
    for index, case in enumerate(random.Random(0).sample([*cases], 300)):
        format, engine, gpu, budget, extra = case
        wanted = request(format, engine=engine, gpu=gpu, **budget, **extra)
        servers = {} if index % 3 else {"trtllm": "8.0", "sglang": "8.0"}
        try:
            select(wanted, config, inventory, servers)
        except Conflict as conflict:
            causes.add(conflict.cause)
            for changed in followed(wanted, conflict.fix):
                refuse_impossible_budget(changed.format, changed.bits)
                select(changed, config, inventory, servers)
        except Refusal as refusal:
            low, high = re.search(r"from ([\d.]+) to ([\d.]+)", refusal.fix).groups()
            for bits in (float(low), float(high), None):
                select(wanted.model_copy(update={"bits": bits}), config, inventory, servers)
    assert len(causes) > 20


def test_the_first_refusal_already_knows_the_model_and_the_budget(tmp_path):
    folder = config_only(tmp_path, QWEN3_235B, num_hidden_layers=1, num_experts=8)
    with pytest.raises(Refusal, match=r"10\.0 and up") as refusal:
        refuse_mistakes(request(engine="trtllm", gpu="h100", bits=6), folder, {})
    assert "a --format out of nvfp4a16, w4a8;" in refusal.value.fix
    assert "int4_awq" not in refusal.value.fix


def test_each_offered_parallel_size_suits_the_format(tmp_path):
    folder = config_only(tmp_path, LLAMA_8B, num_hidden_layers=1, intermediate_size=256)
    config, inventory = read_config(folder), take_inventory(folder)
    with pytest.raises(Refusal, match=r"model: 1, 2, 4\.$"):
        select(request("int4_awq", engine="trtllm", tp=3), config, inventory)
    select(request("int4_awq", engine="trtllm", tp=4), config, inventory)


@pytest.fixture
def four_h100s(monkeypatch):
    cards = [gpus.Gpu(f"cuda:{n}", "", "NVIDIA H100", 80 * 10**9, 0, "9.0") for n in range(4)]
    monkeypatch.setattr(gpus, "visible_gpus", lambda: cards)
    monkeypatch.setattr(selection, "find_installation", lambda *found: Installation(*found, "1"))


@pytest.mark.parametrize(("engine", "fix"), [("trtllm", "fp8, int4_awq"), ("sglang", "--gpu 9.0")])
def test_a_server_that_would_fail_on_this_gpu_is_refused(tmp_path, four_h100s, engine, fix):
    folder = config_only(tmp_path, LLAMA_8B, num_hidden_layers=1)
    wanted, launchers = request(engine=engine, device="auto"), {engine: Launcher()}
    refuse_unservable_here(wanted, folder, {"vllm": Launcher()})
    with pytest.raises(Refusal, match="on this machine would fail") as refusal:
        refuse_mistakes(wanted, folder, launchers)
    assert fix in refusal.value.fix
    for changed in followed(wanted, refusal.value.fix):
        refuse_unservable_here(changed, folder, launchers)


def test_an_export_too_large_for_the_servers_gpus_is_refused(tmp_path, four_h100s):
    facts = assess(request("fp8"), config_only(tmp_path, LLAMA_70B, num_hidden_layers=96)).facts

    def said(configured="vllm", **options):
        wanted = request("fp8", engine="vllm", device="auto", **options)
        return "".join(map(str, server_shortages(wanted, facts, {configured: Launcher()})))

    assert "80.0 GB on 1 GPU(s)" in said() and "Use --tp 2" in said()
    assert "Use --original-tp 4" in said(tp=2, compare_original=True)
    assert not said(tp=2, original_tp=4, task="gsm8k")
    assert "--original-tp 8 needs as many GPUs" in said(tp=2, original_tp=8)
    with pytest.raises(Refusal, match="--original-tp 3, the model's 64 heads do not divide"):
        refuse_unservable_here(request("fp8", original_tp=3), tmp_path, {})
    assert "may use 4" in said(tp=8)
    assert not said(tp=2) and not said("sglang") and not said(ignore_estimates=True)
