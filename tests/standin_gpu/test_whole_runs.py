"""Whole runs on the stand-in's GPUs 1 and 2. GPU 0 stands for one that another step has leased."""

import os
import subprocess
import sys

import pytest

from tests import standin_gpu
from tests.assets.helpers import as_flags, json_lines
from tests.data.test_images import SHAPES, write
from tests.data.test_images import model as vision_model  # noqa: F401
from tests.local_tasks import write_task
from tests.pairs import in_full_matrix
from tests.tiny_models import build_tiny_model

pytestmark = pytest.mark.slow

ONE_GPU, TWO_RANKS = "cuda:1", "cuda:1,cuda:2"
# The engine test's answers are cut short, because the stand-in makes every operator slow.
COMMAND_LINE = """
import gc
gc.set_threshold(100_000)
from quant_pipeline.cli.main import main
from quant_pipeline.loadtest.on_transformers import ANSWER_TOKENS
ANSWER_TOKENS["cuda"] = 3
main()
"""


def publish(model, folder, **options):
    """Run the command line, and require a release with no fault or hazard on the way."""
    options = {"format": "nvfp4", "samples": 4, "store": folder / "store"} | options
    done = subprocess.run(
        [sys.executable, "-c", COMMAND_LINE, "run", model, "--json", *as_flags(options)],
        env=os.environ | standin_gpu.variables(folder / "events", gpus=3),
        capture_output=True,
        text=True,
    )
    events = standin_gpu.read_log(folder / "events")
    assert events.problems == {}, done.stderr
    assert done.returncode == 0, done.stdout + done.stderr
    (result,) = json_lines(done.stdout)
    assert result["status"] == "published"
    assert result["engines"]["transformers"] == "ran"
    contexts = {kind.split()[-1] for kind in events if kind.startswith("contexts")}
    assert contexts == set(options["device"].split(","))
    return result, events


@pytest.mark.parametrize("device", [ONE_GPU, *in_full_matrix(TWO_RANKS)])
def test_a_dense_model_with_images_max_and_tasks(device, vision_model, tmp_path):  # noqa: F811
    rows = [{"question": f"Is {n} even?", "answer": "No"} for n in (1, 11, 111)]
    write_task(
        tmp_path / "tasks",
        "odd",
        rows,
        output_type="generate_until",
        generation_kwargs={"until": ["\n"], "max_gen_toks": 2},
        metric_list=[{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    )
    tasks = {"task": "odd", "task_path": tmp_path / "tasks", "answers": 2, "answer_tokens": 2}
    data = {"calibration": write(tmp_path, SHAPES["path"]), "length": 96}
    result, events = publish(vision_model, tmp_path, device=device, method="max", **data, **tasks)
    assert result["tasks"]["odd"]["items"] == 3
    # compressed-tensors rounds to FP4 with Triton, which launches on the current device.
    assert events["launches of _cast_to_fp4_kernel"]


@pytest.mark.parametrize("device", [TWO_RANKS, *in_full_matrix(ONE_GPU)])
def test_experts_with_self_data_max_and_the_search(device, tmp_path):
    """On two ranks, the rehearsal still takes the twin through one GPU."""
    model = build_tiny_model("qwen3_moe", tmp_path / "model")
    options = {"format": "fp8_dynamic", "method": "max", "bits": 12, "length": 32}
    _, events = publish(model, tmp_path, device=device, **options)
    assert bool(events["collectives"]) == (device == TWO_RANKS)
