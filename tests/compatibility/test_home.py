"""A home folder that an earlier release wrote still opens, and its work can be continued."""

import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors import safe_open

from quant_pipeline.planning.feasibility import assess
from quant_pipeline.release.recipe_file import read_recipe, write_recipe
from quant_pipeline.release.stored_reports import build_report
from quant_pipeline.resources.services import local_services
from quant_pipeline.stages.calibration import calibrate_model
from quant_pipeline.stages.export import export_checkpoint
from quant_pipeline.stages.resolve import start_chain
from quant_pipeline.stages.search import search_plan
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.chain import Chain
from tests.assets.helpers import ASSETS, graphql, invoke, running_ui
from tests.compatibility.changes import changes
from tests.compatibility.home import MODEL, printed_by

ARTIFACTS = Path("home/store/artifacts")


def release(printed, format, number=2):
    return next(each for each in printed if (each["format"], each["number"]) == (format, number))


def published(format):
    return next(each for each in printed_by("list") if each["format"] == format)


def stored(*stages):
    """Work that is done again shows here, as another key or a newer manifest."""
    paths = (path for stage in stages for path in ARTIFACTS.glob(f"{stage}/*/manifest.json"))
    return {path: path.stat().st_mtime for path in paths}


@pytest.mark.parametrize(
    "command", ["list", "list --history", "list --watched", f"compare {MODEL}"]
)
def test_it_reads_as_it_did(then, command):
    assert not changes(then[command], printed_by(command))
    table = invoke(*command.split())
    assert table.exit_code == 0 and "fp8" in table.stdout and "nvfp4" in table.stdout


def test_rollback_returns_to_a_sound_checkpoint(then):
    command = f"rollback {MODEL} --format fp8"
    (restored,) = printed_by(command)
    assert not changes(then[command][0] | {"time": restored["time"]}, restored)
    assert published("fp8") == restored
    assert restored["checkpoints"] == release(then["list --history"], "fp8", 1)["checkpoints"]
    (verdict,) = printed_by(f"check {restored['checkpoints']['compressed-tensors']}")
    assert verdict["status"] == "passed"


def test_gc_removes_what_it_did_and_keeps_what_is_published(then):
    def artifacts(removals):
        return {each["place"] for each in removals if each["kind"] == "artifact"}

    removed = artifacts(printed_by("gc --older-than 0 --keep 0 --keep-codes"))
    expected = artifacts(then["gc --older-than 0 --keep 0 --dry-run"])
    assert removed == expected and not any(Path(place).exists() for place in removed)
    assert [each["stored"] for each in printed_by("list --history")] == [False, True] * 2
    assert not changes(then[f"compare {MODEL}"], printed_by(f"compare {MODEL}"))


@pytest.fixture
def folding(then):
    """The recorded `nvfp4` releases are folded, which their watch list now has to ask for."""
    watch_list = Path("home/watch.yaml")
    watch_list.write_text(watch_list.read_text() + "    fold: true\n")


def chain_of(release):
    fields = {"request": release["request"], "content": release["content"]}
    return Chain.from_json(fields | {"keys": release["artifacts"]})


def test_a_repeated_request_makes_its_work_again_and_leaves_the_old_work(then):
    """The old keys name no libraries and no device, so nothing vouches for their artifacts."""
    before, old = stored("*"), release(then["list"], "fp8")
    (result,) = printed_by(f"run {MODEL} --format fp8")
    assert not result["reused"] and not result["trial"]
    assert before.items() <= stored("*").items()
    assert (result["bits"], result["bytes"]) == (old["facts"]["bits"], old["facts"]["bytes"])


def test_a_run_continues_from_old_codes_and_does_not_say_what_made_them(then, tmp_path):
    old, services = release(then["list"], "nvfp4"), local_services()
    chain = chain_of(old)
    chain = replace(chain, request=chain.request.model_copy(update={"bits": 7}))
    for stage in (search_plan, export_checkpoint):
        chain = chain.extended(stage(services, chain))
    chain.refuse_if_failed(services.store)
    assert 6 < chain.facts(services.store)["export"]["bits"] <= 7
    write_recipe(tmp_path, services.store, chain)
    recipe = read_recipe(tmp_path)
    assert "unrecorded" in recipe.made_on and "unrecorded" in recipe.libraries["torch"]


@pytest.mark.usefixtures("folding")
def test_a_new_calibration_is_stored_under_the_old_ones_names(then):
    def read_calibration(key):
        path = ARTIFACTS / "calibration" / key / "manifest.json"
        (file,) = path.parent.glob("*/layer-00000.safetensors")
        with safe_open(file, "numpy") as layer:
            parts = {key: layer.get_slice(key) for key in layer.offset_keys()}
            tensors = {key: (part.get_dtype(), part.get_shape()) for key, part in parts.items()}
        return json.loads(path.read_text())["identity"]["recipe"], tensors

    old = release(then["list --history"], "nvfp4", 1)
    old_recipe, old_tensors = read_calibration(old["artifacts"]["calibration"])
    # Only the two stages that decide what is stored are run, on the recorded tokens.
    services, options = local_services(), {"calibration": "text.jsonl", "promote": True}
    chain = start_chain(services, services.hub.resolve(MODEL), "nvfp4", options)
    config = services.hub.fetch_config(chain.model)
    assessment = services.build(chain, "recipe", {}, lambda _: assess(chain.request, config))
    chain = replace(chain, keys={"recipe": assessment.key, "dataset": old["artifacts"]["dataset"]})
    (calibration,) = calibrate_model(services, chain)
    assert not calibration.reused
    recipe, tensors = read_calibration(calibration.key)
    # Old codes and manifests hold asdict(QuantSpec), so its fields can't be renamed.
    assert not changes(old_recipe, recipe)
    # The codes are stored under the names of QuantizedWeight's fields.
    # Format 1 lacks the folds' scales, which only the conversion of adapters reads.
    assert {key for key in tensors if not key.startswith("fold/")} == old_tensors.keys()
    # Format 2 packs two codes into a byte, and stores NVFP4's block scales as E4M3.
    for key, (dtype, shape) in old_tensors.items():
        if key.startswith("nvfp4/") and key.endswith("/codes"):
            dtype, shape = "U8", [shape[0], shape[1] // 2]
        is_packed_scale = key.startswith("nvfp4/") and key.endswith("/block_scales")
        assert tensors[key] == ("F8_E4M3" if is_packed_scale else dtype, shape)
    assert {key.split("/")[-1] for key in tensors if key.startswith("nvfp4/")} == {
        "codes",
        "block_scales",
        "tensor_scale",
        "input_scale",
    }


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_report_is_rebuilt_from_the_old_manifests(then, format):
    def figures(folder):
        page = re.sub(r"<(style|svg).*?</\1>", "", (folder / "report.html").read_text(), flags=re.S)
        return set(re.findall(r"(?<![\w.])\d+\.\d+(?![.\d])", re.sub(r"<[^>]*>", " ", page)))

    old = release(then["list"], format)
    shutil.rmtree(ARTIFACTS / "report")
    # Not through `run`, which measures again whenever a library has been upgraded.
    rebuilt = build_report(Store(), chain_of(old))
    expected = figures(Path(old["checkpoints"]["compressed-tensors"]).parent)
    assert len(expected) > 5 and expected <= figures(rebuilt.folder)


@pytest.mark.slow
def test_the_ui_shows_the_old_runs(then, tmp_path):
    runs = {printed[0]["run_id"] for command, printed in then.items() if command.startswith("run")}
    with running_ui([sys.executable, "-m", "quant_pipeline"], tmp_path / "ui.log") as url:
        shown = graphql(
            url,
            """{
              runsOrError {... on Runs {results {id status stepStats {status}}}}
              assetNodes {opName assetMaterializations {runId partition metadataEntries {label}}}
            }""",
        )
    old = [run for run in shown["runsOrError"]["results"] if run["id"] in runs]
    assert [(run["status"], len(run["stepStats"])) for run in old] == [("SUCCESS", 5)] * len(runs)
    assert {node["opName"] for node in shown["assetNodes"]} >= set(ASSETS)
    for node in (node for node in shown["assetNodes"] if node["opName"] in ASSETS):
        made = node["assetMaterializations"]
        assert {each["runId"] for each in made} >= runs
        assert {each["partition"] for each in made} == {f"fp8|{MODEL}", f"nvfp4|{MODEL}"}
        assert all(each["metadataEntries"] for each in made)
