"""Whatever interrupts a run, nothing partial is seen and the next run ends as if nothing had."""

import json
import shutil
import signal
import subprocess
from contextlib import contextmanager
from functools import partial

import pytest

from quant_pipeline.assets.outcomes import STATUS_TAG
from quant_pipeline.fs import files
from quant_pipeline.instance import open_instance
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import all_current
from tests.assets.helpers import as_flags, invoke
from tests.forked import exit_code, forked_command
from tests.operations.killed import die_in
from tests.servers import minio_client

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("light_runs")]

# One stage of each of the five assets.
STAGES = ["dataset", "calibration", "search", "export", "load_test"]


@pytest.fixture(scope="module")
def command(model, quick):
    options = quick | {"method": "gptq", "device": "cpu"}
    return ["run", str(model), "--format", "nvfp4", *as_flags(options), "--json"]


@pytest.fixture(scope="module")
def undisturbed(command, tmp_path_factory):
    return weights(invoke(*command, "--store", tmp_path_factory.mktemp("store")).stdout)


def weights(output):
    result = json.loads(output)
    assert result["status"] == "published", result
    folder = files.locate(result["checkpoints"]["compressed-tensors"])
    found = {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}
    assert found
    return found


def finished(store):
    """Each artifact's manifest, whose stamp would change if the work were done again."""
    states = files.list_files(store.root / "artifacts")
    return {name: state.stamp for name, state in states.items() if name.endswith("/manifest.json")}


def still_finished(store, before):
    now = finished(store)
    assert before.items() <= now.items()
    return now


def assert_nothing_partial(store):
    assert all_current(store) == []
    for name in finished(store):
        store.open(*name.split("/")[:2])


def test_kill_9_in_each_asset(command, undisturbed, tmp_path):
    store, done = Store(), {}
    for stage in STAGES:
        # With one slot in the pool, a run that waited on the dead one's would never end.
        with forked_command(command, tmp_path / "output", partial(die_in, stage)) as process:
            assert exit_code(process) == -signal.SIGKILL
        assert_nothing_partial(store)
        done = still_finished(store, done)
        assert not [name for name in done if name.startswith(stage)]
        if stage == "calibration":
            (first_layer,) = store.root.glob("work/calibration/*/files/layer*")
            written = first_layer.stat().st_mtime_ns

    assert weights(invoke(*command).stdout) == undisturbed
    still_finished(store, done)
    (kept,) = store.root.glob(f"artifacts/calibration/*/*/{first_layer.name}")
    assert kept.stat().st_mtime_ns == written
    with open_instance() as instance:
        assert [run.status.value for run in instance.get_runs()] == ["SUCCESS"] + ["FAILURE"] * 5


def assert_worth_retrying(result, words):
    assert result.exit_code != 0
    assert words in json.loads(result.stdout)["findings"][0]["message"]
    with open_instance() as instance:
        assert not any(run.tags.get(STATUS_TAG) for run in instance.get_runs(limit=1))


def test_s3_goes_down_during_an_upload(command, undisturbed, tmp_path, monkeypatch):
    upload, uploaded = files.upload, []

    def upload_until_the_outage(source, target):
        uploaded.extend([target] * ("/export/" in str(target)))
        if len(uploaded) == 3:
            process.kill()
            process.wait()
        upload(source, target)

    with minio_client(tmp_path) as server:
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        with server.up() as process, monkeypatch.context() as patch:
            store = Store(server.new_bucket())
            patch.setattr(files, "upload", upload_until_the_outage)
            assert_worth_retrying(invoke(*command, "--store", store.url), "S3 failed")
        with server.up():
            assert_nothing_partial(store)
            done = finished(store)
            assert not [name for name in done if name.startswith("export")]
            monkeypatch.setattr("quant_pipeline.export.checkpoint.export", None)
            assert weights(invoke(*command, "--store", store.url).stdout) == undisturbed
            still_finished(store, done)


@contextmanager
def small_disk(folder):
    """Yield a function that sets the disk's size."""
    folder.mkdir()
    if subprocess.call(["mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", folder]) != 0:
        pytest.skip("mounting a small disk needs root")
    try:
        yield lambda size: subprocess.check_call(["mount", "-o", f"remount,size={size}", folder])
    finally:
        subprocess.check_call(["umount", "--lazy", folder])


def test_the_disk_fills_up_again_and_again(command, undisturbed, tmp_path, monkeypatch):
    # As if another program took the room after the run had made sure of it.
    roomy = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: roomy)
    store, done, stopped_after = Store(str(tmp_path / "disk")), {}, set()
    with small_disk(store.root) as resize:
        for size in (int(50_000 * 1.7**step) for step in range(16)):
            resize(size)
            result = invoke(*command, "--store", store.url)
            done = still_finished(store, done)
            if result.exit_code == 0:
                break
            assert_worth_retrying(result, "disk filled up")
            assert_nothing_partial(store)
            stopped_after.add(len(done))
        assert weights(result.stdout) == undisturbed
    assert len(stopped_after) > 1


def test_two_identical_commands_started_together(command, undisturbed, tmp_path):
    outputs = [tmp_path / "one", tmp_path / "other"]
    with forked_command(command, outputs[0]) as one, forked_command(command, outputs[1]) as other:
        assert [exit_code(one), exit_code(other)] == [0, 0]
    assert [weights(output.read_text()) for output in outputs] == [undisturbed] * 2
    assert [release.number for release in all_current(Store())] == [1]
