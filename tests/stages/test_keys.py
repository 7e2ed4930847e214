"""Whatever changes, each stage either gets another key or makes exactly what it made before."""

import importlib.metadata
import json
import random
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache

import pytest
import yaml
from safetensors.torch import load_file, save_file

from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.devices import gpus
from quant_pipeline.process import libraries
from quant_pipeline.release.recipe_file import FILE, write_recipe
from quant_pipeline.schema.request import Options
from quant_pipeline.stages.keys import READS, keyed_everywhere
from quant_pipeline.store.artifacts import Store
from quant_pipeline.tasks import evaluate
from tests.lora import build_adapter
from tests.preflight.rehearsal.helpers import config_only
from tests.serving.test_selection import with_package
from tests.stages.replay import Replay, result_of
from tests.tiny_models import build_tiny_model

pytestmark = pytest.mark.usefixtures("real_pictures")
SEED = 0
STAGES = [*READS, "release"]
FIRST = {"format": "nvfp4", "method": "gptq", "bits": 7, "samples": 8, "length": 32}
FIRST |= {"device": "cpu", "calibration": "chats.jsonl", "task": "sums", "task_path": "."}
FIRST |= {"answers": 2, "answer_tokens": 4}
# Other values for each option, of which the seed picks one.
OPTIONS = {
    "format": ["mxfp4", "int4_awq"],
    "engine": ["transformers,vllm"],
    "calibration": ["other.jsonl", "self"],
    "column": ["text"],
    "samples": [4, 12],
    "length": [16, 48],
    "evaluation": ["other.jsonl"],
    "method": ["rtn", "best", "max"],
    "fold": [True],
    "bits": [7.5, 8],
    "active_bits": [7.25, 7.75],
    "max_kl": [5, 10],
    "scorer": ["auto_quantize"],
    "kv_cache": ["fp8"],
    "rotate": [16, 32],
    "tp": [2],
    "ep": [True],
    "context": [512],
    "engine_arg": ["transformers:--log-level=info"],
    "adapter": ["adapter"],
    "gpu": ["b200"],
    "exclude": ["*.down_proj"],
    "dequantize": [True],
    "layer": ["*.o_proj=fp8"],
    "like": ["published"],
    "device": ["cpu,cpu"],
    "require_ran": [True],
    "concurrency": ["2", "1,32"],
    "max_first_token_ms": [50, 500],
    "max_token_ms": [5, 50],
    "min_tokens_per_second": [10, 1000],
    "compare_original": [True],
    "original_tp": [2],
    "task": ["products"],
    "task_path": ["model"],
    "task_limit": [1, 3],
    "task_repeats": [2],
    "task_chat": [False],
    "min_recovery": ["50%", "99%"],
    "answers": [1, 3],
    "answer_tokens": [2, 8],
    "max_length_increase": ["5%", "50%"],
    "ignore_estimates": [True],
    "trust_remote_code": [True],
    "promote": [True],
    "trial": [True],
    "output": ["copy", "other-copy"],
    "public": [True],
}
LOAD_FIGURES = {"compare_original", "max_first_token_ms", "max_token_ms", "min_tokens_per_second"}
# A request can't have both sides of one of these.
CONFLICTS = [
    ({"bits", "active_bits"}, {"max_kl"}),
    ({"trial"}, {"promote"}),
    ({"rotate"}, {"tp", "engine", "engine_arg", "require_ran", *LOAD_FIGURES}),
    ({"layer"}, {"format", "rotate", "engine"}),
]
# No version of these changes what a stage makes.
PLUMBING = {"quant-pipeline", "filelock", "psutil", "pydantic", "pydantic-core", "packaging"}
PLUMBING |= {"rich", "tqdm", "typing-extensions", "universal-pathlib", "huggingface-hub"}
PLUMBING |= {"fsspec", "setuptools", "six", "pytest", "pluggy"}
PLUMBING |= {"cycler", "kiwisolver", "markupsafe"}
# Once it is loaded, its vendored `six` is an import hook, which every later import calls.
PLUMBING |= {"botocore"}


def in_json(change):
    def edit(file):
        file.write_text(json.dumps(change(json.loads(file.read_text()))))

    return edit


def swap_two_tokens(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["e"], vocabulary["t"] = vocabulary["t"], vocabulary["e"]
    return tokenizer


def halve_weights(file):
    save_file({name: 0.5 * one for name, one in load_file(file).items()}, file, {"format": "pt"})


def writing(text):
    def write(file):
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)

    return write


def write_chats(file, seed=1):
    letters = random.Random(seed)
    texts = ("".join(letters.choices("etaoin shrdlu", k=100)) for _ in range(64))
    rows = ({"messages": [{"role": "user", "content": one}], "text": one[::-1]} for one in texts)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


TEMPLATE = "{% for message in messages %}> {{ message.content }}{% endfor %}"
FILES = {
    "model/config.json": in_json(lambda config: config | {"rms_norm_eps": 0.1}),
    "model/generation_config.json": in_json(lambda config: config | {"repetition_penalty": 2.0}),
    "model/model.safetensors": halve_weights,
    "model/tokenizer.json": in_json(swap_two_tokens),
    "model/tokenizer_config.json": in_json(lambda config: config | {"eos_token": "<s>"}),
    "model/chat_template.jinja": writing(TEMPLATE),
    "model/additional_chat_templates/tool_use.jinja": writing(TEMPLATE),
    "model/README.md": writing("---\nlicense: mit\n---\n"),
    "model/LICENSE": writing("Other terms."),
    "model/NOTICE": writing("A new notice."),
    "model/train.log": writing("A file that no loader reads."),
    "chats.jsonl": write_chats,
}


def without_lm_eval(job, out, variables):
    """The evaluation's process knows only its job, so the job stands for what it computes."""
    if job.folder is None:
        listed = {"metric": "acc", "items": job.limit or 4, "needs_log_probabilities": True}
        listed |= {"generates": True}
        return {name: listed | {"digest": job.task_path} for name in job.tasks}
    (out / "job.json").write_text(json.dumps(asdict(job)))
    items = [{"score": 1.0, "answer": "", "response": ""}] * (job.limit or 4)
    answers = [{"tokens": 1, "capped": False, "looping": False}] * len(job.prompts)
    scored = {"tasks": {name: {"acc": items} for name in job.tasks}, "answers": answers}
    (out / evaluate.SCORES).write_text(json.dumps(scored))
    return scored


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    build_tiny_model("llama", folder / "model", **sizes)
    build_adapter(folder / "model", folder / "adapter")
    (folder / "model/README.md").write_text("---\nlicense: apache-2.0\n---\n")
    (folder / "model/LICENSE").write_text("The terms.")
    # It asks for what the first run has, so it changes no key.
    published = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
    config_only(folder / "published", read_config(folder / "model"), **published)
    write_chats(folder / "chats.jsonl", seed=0)
    write_chats(folder / "other.jsonl", seed=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        # A replay stops before it delivers anything, so it needs no hub.
        patch.setattr("quant_pipeline.stages.rehearsal.refuse_unusable_output", lambda *_: None)
        patch.setattr(evaluate, "_run", without_lm_eval)
        patch.setattr("quant_pipeline.stages.tasks.scoring_engine", lambda *_: "transformers")
        yield folder


@pytest.fixture(scope="module")
def first(folder):
    return Replay(str(folder / "store")).run(folder / "model", launchers={}, **FIRST)


@pytest.fixture(scope="module")
def replay(folder, first):
    """A run with some of the options and files changed, by their names, and any more options."""
    chance, launchers = random.Random(SEED), {"vllm": with_package(folder, "vllm", "0.35.0")}
    values = {name: chance.choice(choices) for name, choices in OPTIONS.items()}

    def run(*names, redo=None, **more):
        options = FIRST | {name: values[name] for name in names if name in OPTIONS}
        options |= {"bits": None} if "max_kl" in names else {}
        options |= {"output": "hf://org/name"} if "public" in names else {}
        with edited(folder, [name for name in names if name in FILES]):
            store = Replay(first.url, first, redo)
            return store.run(folder / "model", launchers=launchers, **options | more)

    return run


@contextmanager
def edited(folder, names):
    files = [folder / name for name in names]
    before = {file: file.read_bytes() for file in files if file.exists()}
    try:
        for name in names:
            FILES[name](folder / name)
        yield
    finally:
        for file in files:
            file.unlink(missing_ok=True)
            if file in before:
                file.write_bytes(before[file])


@pytest.fixture(scope="module")
def redone(first, replay):
    """The stages that each change gives another key, though all upstream of them is the same."""
    return {name: replay(name).changed_from(first) for name in (*OPTIONS, *FILES)}


@contextmanager
def upgraded(*names):
    real = importlib.metadata.version
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            importlib.metadata, "version", lambda one: "99" if one in names else real(one)
        )
        yield


def test_every_option_file_and_stage_is_covered(first, folder):
    assert OPTIONS.keys() == {"format", *Options.model_fields}
    assert keyed_everywhere(first.chain.request) == {"trust_remote_code"}
    assert {f"model/{file.name}" for file in (folder / "model").glob("*.*")} <= FILES.keys()
    assert first.identities.keys() == {*STAGES, "task_list"}


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_that_keeps_its_key_is_unaffected(stage, first, replay, redone):
    """It is made again with all the changes that its key ignores. The seed settles conflicts."""
    ignored = {name for name in redone if stage not in redone[name]}
    chance = random.Random(f"{SEED} {stage}")
    for sides in CONFLICTS:
        ignored -= chance.choice(sides) if all(side & ignored for side in sides) else set()

    again = replay(*ignored, redo=stage)

    made, identity = first.artifacts[stage], first.identities[stage]
    assert again.identities[stage] == identity
    assert again.result == result_of(made.outcome, made.folder)
    if stage != "release":
        assert again.opened <= identity["inputs"].keys()
    assert distributions_of(again.packages) - PLUMBING <= identity["libraries"].keys()


@cache
def owners():
    return importlib.metadata.packages_distributions()


def distributions_of(packages):
    names = (name for package in packages for name in owners().get(package, ()))
    return {name.lower().replace("_", "-") for name in names}


def test_an_upgrade_redoes_the_stages_that_use_the_library(first, replay):
    """The test above shows that a stage calls no library but those in its key."""
    for library in libraries.versions(libraries.EVERY):
        with upgraded(library):
            changed = replay().changed_from(first)
        keyed = {
            name for name, one in first.identities.items() if library in one.get("libraries", ())
        }
        assert changed - {"release"} == keyed - {"release"}
        assert changed or library in libraries.COMPILERS["cuda"]
        assert ("calibration" in changed) == (library in (*libraries.RUNTIME, "numba", "llvmlite"))


def test_work_is_shared_where_it_can_be(first, replay, redone):
    assert replay().changed_from(first) == set()
    assert not redone["format"] & {"dataset", "original", "original_tasks"}
    assert redone["bits"] == {"recipe", "search", "release"}
    assert redone["model/README.md"] == redone["model/LICENSE"] == {"export"}
    assert redone["min_recovery"] == {"tasks", "release"}
    assert not any(redone[name] for name in ("output", "trial", "promote", "model/train.log"))


@pytest.mark.parametrize("name", ["photo.png", "model/source.spm", "model/bpe.codes"])
def test_images_and_rare_vocabularies_redo_the_tokens(first, seeing, name):
    def run():
        options = {"calibration": str(seeing / "chats.jsonl"), "device": "cpu"}
        return Replay(first.url, first).run(seeing / "model", "fp8", {}, **options)

    (seeing / name).write_text("Before.")
    before = run()
    (seeing / name).write_text("After.")
    assert "dataset" in run().changed_from(before)


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    """A model that sees images and has no tokenizer.json, and a chat that names an image."""
    folder = tmp_path_factory.mktemp("seeing")
    (build_tiny_model("gemma3_multimodal", folder / "model") / "tokenizer.json").unlink()
    content = [{"type": "image", "image": "photo.png"}, {"type": "text", "text": "What is it?"}]
    row = {"messages": [{"role": "user", "content": content}]}
    (folder / "chats.jsonl").write_text(json.dumps(row) + "\n")
    return folder


def test_the_kind_of_device_counts_and_its_number_does_not(first, replay, redone, monkeypatch):
    names = ["H100", "H100", "B200"]
    found = [gpus.Gpu(f"cuda:{n}", str(n), name, 2**37, 2**37) for n, name in enumerate(names)]
    monkeypatch.setattr(gpus, "visible_gpus", lambda: found)
    zero, one, other = (replay(device=f"cuda:{n}") for n in range(3))
    on_device = {stage for stage, reads in READS.items() if reads.device}

    assert one.changed_from(zero) == set()
    assert other.changed_from(zero) == on_device
    # A task's default limit on reasoning tokens is lower on a CPU.
    assert zero.changed_from(first) == on_device | {"task_list", "tasks", "release"}
    assert redone["device"] == {stage for stage, reads in READS.items() if reads.ranks}
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    assert replay(device="cuda:0").changed_from(zero) == on_device


def test_the_recipe_file_names_what_made_the_weights(first, tmp_path):
    """Its release may be assembled by another worker, or after an upgrade."""
    installed = libraries.versions(["quant-pipeline", "torch", "numba", "tokenizers"])
    request = first.chain.request.model_copy(update={"device": "cpu,cpu"})
    with upgraded(*installed):
        write_recipe(tmp_path, Store(first.url), replace(first.chain, request=request))
    spec = yaml.safe_load((tmp_path / FILE).read_text())
    assert spec["made_on"] == "1 x cpu" and installed.items() <= spec["libraries"].items()
