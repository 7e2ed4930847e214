"""A check that crashes is an error, and the other checks still run."""

import shutil
from dataclasses import replace

import pytest
import torch

from quant_pipeline.inspector.files import all_rules
from quant_pipeline.inspector.guard import guarded
from quant_pipeline.inspector.numbers import against_source, deep
from tests.inspector.helpers import Checkpoint, caught, errors, flatten


def crash(*_):
    raise RuntimeError("planted")


@pytest.mark.parametrize(
    ("module", "name"),
    [(all_rules, "check_formats"), (deep, "wrong_shapes"), (against_source, "layer_changes")],
)
def test_a_crash_is_an_error_beside_the_other_findings(checkpoint, monkeypatch, module, name):
    made = checkpoint("fp8")
    with made.tensors() as tensors:
        tensors["model.layers.1.mlp.down_proj.weight_scale"] *= 50
    monkeypatch.setattr(module, name, crash)
    findings = made.check("vllm", source=True, deep=True)
    assert "planted" in caught(findings, "unexpected-error", "").message
    caught(findings, "answers-agree", "logits")


def test_torch_running_out_of_memory_is_not_blamed_on_the_checkpoint():
    with pytest.raises(RuntimeError, match="allocate memory"):
        guarded(lambda: [torch.empty(1 << 60, dtype=torch.uint8)])


def test_a_crash_blocks_an_export(healthy, monkeypatch):
    monkeypatch.setattr(all_rules, "compare_configs", crash)
    caught(flatten(healthy("fp8").asset_checks()), "unexpected-error", "crash")


def test_a_router_bias_that_lost_its_precision_is_named(checkpoint, tmp_path):
    made = checkpoint("fp8", architecture="glm4_moe")
    made = replace(made, source=shutil.copytree(made.source, tmp_path / "source"))
    for folder in (made.folder, made.source):
        with Checkpoint(folder, folder).tensors() as tensors:
            name = next(name for name in tensors if name.endswith("e_score_correction_bias"))
            # bfloat16 steps by 0.5 here, and so rounds all of these to one value.
            tensors[name] = 100 + torch.linspace(-0.2, 0.2, len(tensors[name]))
    assert not errors(made.check(source=True))
    with made.tensors() as tensors:
        tensors[name] = tensors[name].bfloat16()
    assert errors(findings := made.check(source=True)) == [caught(findings, "function-kept", name)]
