"""What only the CUDA path can get wrong, tested on the stand-in within this process."""

from dataclasses import replace
from itertools import islice

import pytest
import torch

from quant_pipeline.calibration.calibrate import calibrate
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.data import generation
from quant_pipeline.data.tokenizer import Tokenizer
from quant_pipeline.devices.copies import pinned
from quant_pipeline.devices.current import make_current
from quant_pipeline.engines.engine import SERVERS
from quant_pipeline.planning.feasibility import make_spec
from quant_pipeline.resources.gpu import GpuResource
from quant_pipeline.runtime.driver import gather_hidden, run_model
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema.request import Request
from quant_pipeline.search.fisher import streamed_sensitivity
from quant_pipeline.serving import server
from quant_pipeline.serving.embedded.worker import Worker
from quant_pipeline.serving.launcher import Installation, Launcher
from quant_pipeline.serving.logs import EngineFailure
from tests import standin_gpu
from tests.loadtest.exports import make_export
from tests.standin_gpu import ledger
from tests.standin_gpu.runtime import HOST
from tests.tiny_models import build_tiny_model

TOKENS = torch.randint(320, (2, 16), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return build_tiny_model("llama", tmp_path_factory.mktemp("source"))


@pytest.fixture
def events():
    """Every test must also end without a fault or a hazard."""
    with standin_gpu.machine(jitter=0.5) as events:
        yield events
    assert events.problems == {}


def test_a_leased_gpu_is_current_and_its_caches_are_released(events):
    def work(devices):
        pinned(torch.ones(1000, device=devices[0]))
        return torch.cuda.current_device()

    assert GpuResource().run(work, "cuda:1") == 1
    assert ledger.machine.peak[HOST] and not any(ledger.machine.reserved.values())


def test_the_embedded_engine_computes_on_its_own_gpu(source, events):
    (worker := Worker()).load("AutoModelForCausalLM", str(source), "cuda:1")
    assert worker.forward([5, 6]).device == torch.device("cuda", torch.cuda.current_device())


def test_the_search_scores_the_same_each_time(source, tmp_path):
    codes = make_export(source, tmp_path, "fp8_dynamic").codes
    with standin_gpu.machine(jitter=0.5) as events:
        first, second = (
            streamed_sensitivity(
                StreamedModel(source, "cuda:0"), Codes(codes, device="cuda:0"), TOKENS
            )
            for _ in range(2)
        )
    assert first == second and first.damage["fp8_dynamic"] and events.problems == {}
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "format"), [("mixtral", "nvfp4"), ("qwen3_5", "int4_awq")]
)
def test_max_resumes_to_the_same_bytes(architecture, format, tmp_path, events):
    model, out = build_tiny_model(architecture, tmp_path / "model"), tmp_path / "codes"
    request = Request(model="m", revision="r", format=format, method="max", engine=["vllm"])
    make_current("cuda:1")
    assert calibrate(model, TOKENS, make_spec(request, model), out, "cuda:1").passed
    last = max(out.glob("layer-*.safetensors"))
    first_bytes = last.read_bytes()
    last.unlink()
    calibrate(model, TOKENS, make_spec(request, model), out, "cuda:1")
    assert last.read_bytes() == first_bytes


@pytest.mark.slow
def test_auto_quantize_scores_the_same_each_time(source):
    from quant_pipeline.search.auto_quantize import auto_quantize_sensitivity, load_whole_model

    spec = make_spec(Request(model="m", revision="r", format="nvfp4", bits=6), source)
    with standin_gpu.machine(jitter=0.5) as events:
        model = StreamedModel(source, "cuda:0")
        first, second = (
            auto_quantize_sensitivity(load_whole_model(model), model.inventory, spec, TOKENS)
            for _ in range(2)
        )
    assert first == second and first.damage and events.problems == {}


def test_a_model_that_adds_to_repeated_rows_runs_the_same_each_time(tmp_path, events):
    model = StreamedModel(build_tiny_model("jetmoe", tmp_path), "cuda:0")
    assert gather_hidden(run_model(model, TOKENS)).equal(gather_hidden(run_model(model, TOKENS)))


def test_a_server_and_a_probe_find_the_gpu_free(source, tmp_path, monkeypatch):
    """After the server fails on a twin, the probe is started on the original."""
    export = make_export(source, tmp_path, "fp8", engine=["vllm"], layer=["lm_head=fp8"])
    installed, held = Installation("vllm", Launcher(environment=tmp_path), "1"), []

    def start(*_):
        held.append(torch.cuda.memory_reserved(0) + ledger.machine.reserved[HOST])
        pinned(torch.ones(1000, device="cuda:0"))
        raise EngineFailure("it ended", "")

    monkeypatch.setattr(server, "run_server", start)
    monkeypatch.setattr(server, "run_probe", start)
    monkeypatch.setattr("quant_pipeline.loadtest.load_test.find_installation", lambda *_: installed)
    monkeypatch.setitem(SERVERS, "vllm", replace(SERVERS["vllm"], probe=lambda *_: ["probe"]))
    with standin_gpu.machine():
        export.load_test(tmp_path, {"vllm": installed.launcher}, "cuda:0", rehearsal=True)
    # Only small buffers stay, such as RoPE's frequencies.
    assert len(held) == 2 and max(held) < 4000


@pytest.mark.parametrize(("start", "length"), [(1, 32), (2, 32), (1, 20)])
def test_self_data_has_no_spare_passage(source, events, monkeypatch, start, length):
    tokenizer, generated = Tokenizer(source), []
    tokenizer.start = [1] * start

    def generate(model, tokenizer, prompts, rows, tokens, *_):
        generated.append(rows * tokens)
        return [tokenizer.start + [9] * (tokens - start)] * rows

    monkeypatch.setattr(generation, "_generate_batch", generate)
    (sequence,) = islice(generation.generate_sequences(source, tokenizer, 1, length, "cuda:0"), 1)
    assert len(sequence) == length and sum(generated) <= length + 4
