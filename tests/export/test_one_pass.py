"""The export packs stacks of experts, and checks each shard while it writes the next."""

from dataclasses import replace

import pytest
import torch

from quant_pipeline.calibration.codes import layer_file, write_layer
from quant_pipeline.calibration.stacks import in_stacks, stacked
from quant_pipeline.export import against_plan, checkpoint, shards
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.runtime.streaming import StreamedModel
from tests import standin_gpu

LAYOUTS = {"vllm": "compressed-tensors", "trtllm": "modelopt"}
LAYER = "model.layers.0"


def exported(run, out, device="cpu"):
    return checkpoint.export(run.request, run.source, run.codes.folder, LAYOUTS, out, device)


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)


@pytest.mark.usefixtures("small_shards")
def test_a_layer_is_checked_before_its_copied_tensors_are_written(calibrated, tmp_path):
    """Attention modules are recognized by `k_proj`, which is copied here, after the layers."""
    options = {"kv_cache": "fp8", "exclude": ["*.[qkv]_proj"], "engine": [*LAYOUTS]}
    run = calibrated("llama", "fp8", **options)
    assert not [name for name in run.codes.plan if "k_proj" in name]
    outcome = exported(run, tmp_path / "out")
    assert outcome.passed, outcome.findings
    assert len([*tmp_path.glob("out/modelopt/*.safetensors")]) > 3


@pytest.mark.usefixtures("small_shards")
def test_faults_between_memory_and_the_disk_are_caught(calibrated, tmp_path, monkeypatch):
    run = calibrated("qwen3_moe", "nvfp4", method="best", fold=True, engine=[*LAYOUTS])
    write, expert = shards.write_tensors, f"{LAYER}.mlp.experts.2.up_proj"
    folded, copied = f"{LAYER}.input_layernorm.weight", f"{LAYER}.self_attn.q_norm.weight"
    assert folded in run.codes.layer(0).tensors and copied not in run.codes.layer(0).tensors

    def write_wrongly(file, tensors, metadata):
        wrong = tensors.keys() & {f"{expert}.weight_packed", copied}
        write(file, tensors | {name: tensors[name] * 2 for name in wrong}, metadata)

    # The fold is lost, so the source's norm is copied in its place.
    monkeypatch.setattr(
        checkpoint,
        "_as_in_source",
        lambda changed, *_: {n: changed[n] for n in changed if n != folded},
    )
    monkeypatch.setattr(shards, "write_tensors", write_wrongly)
    monkeypatch.setattr("quant_pipeline.schema.rules.summarized", lambda found, **_: [*found])
    findings = exported(run, tmp_path / "out").checks["logits_match_plan"]
    wrong = {finding.subject for finding in findings if finding.rule == "packed-values"}
    assert wrong == {expert, copied, folded}


def test_no_unchanged_expert_is_kept_in_memory_until_it_is_copied(
    calibrated, tmp_path, monkeypatch
):
    """An up projection that a fold changed shares its parameter with every gate projection."""
    run = calibrated("qwen3_moe", "nvfp4", exclude=["*.experts.*"], engine=[*LAYOUTS])
    name, kept = f"{LAYER}.mlp.experts.0.up_proj.weight", []
    file = layer_file(run.codes.folder, 0)
    changed = {name: 2 * StreamedModel(run.source, "cpu").layer(0).tensor(name)}
    write_layer(file, replace(run.codes.fitted(0), changed=changed))
    compare = against_plan._compare_copied

    def watching(model, files, headers):
        kept.extend(files.awaited)
        compare(model, files, headers)

    monkeypatch.setattr(against_plan, "_compare_copied", watching)
    assert not exported(run, tmp_path / "out").checks["logits_match_plan"]
    assert not kept


def test_a_layer_that_cannot_be_decoded_fails(calibrated, tmp_path, monkeypatch):
    run, pack = calibrated("llama", "fp8", engine=[*LAYOUTS]), checkpoint._quantized_tensors
    lost = f"{LAYER}.mlp.up_proj.weight_scale"
    monkeypatch.setattr(
        checkpoint,
        "_quantized_tensors",
        lambda *a: {k: t for k, t in pack(*a).items() if k != lost},
    )
    findings = exported(run, tmp_path / "out").checks["logits_match_plan"]
    assert {f.subject for f in findings if "can't be decoded" in f.message} == {*LAYOUTS.values()}


@pytest.mark.parametrize(("format", "engine"), [("int4_awq", "vllm"), ("nvfp4", "trtllm")])
def test_launches_and_syncs_do_not_grow_with_the_experts(calibrated, format, engine):
    def count(experts):
        sizes = {"num_local_experts": experts, "num_hidden_layers": 1}
        run = calibrated("qwen3_moe", format, model=sizes, engine=[engine], folder=f"{experts}")
        target = checkpoint.Target(LAYOUTS[engine], [], run.source.parent / "out")
        run.codes.device = device = torch.device("cuda:0")
        with standin_gpu.machine(), standin_gpu.recording() as events:
            [*checkpoint.write_parts(run.source, run.codes, [target])]
            files = against_plan._Files(stored := StoredCheckpoint(target.folder))
            weights = run.codes.layer(0).weights
            for names in in_stacks(weights, device):
                stack = stacked([weights[name] for name in names], device)
                against_plan._compare_stack(files, stored, names, stack)
        assert len(weights) > 3 * experts and not files.findings and not events.problems
        return events.launches, events.syncs

    few, many = count(4), count(16)
    assert 0 < many[0] <= few[0] and 0 < many[1] <= few[1]
