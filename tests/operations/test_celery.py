"""deploy/celery as it ships, on real servers. No two machines share a folder."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import dagster as dg
import pytest

from quant_pipeline.assets.partitions import add_model, partition_key
from quant_pipeline.fs import files
from quant_pipeline.instance import open_instance
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import all_current
from tests.assets.helpers import ASSETS, graphql, running_ui
from tests.servers import minio as minio
from tests.servers import postgres, redis, running, wait_for
from tests.tiny_models import build_tiny_model

DEPLOY = Path(__file__).parents[2] / "deploy" / "celery"
FORMATS = ["fp8", "nvfp4"]
BROKER = "from dagster_celery.app import app; print(app.conf.broker_url, app.conf.result_backend)"


def test_a_worker_never_falls_back_to_a_default_broker():
    # With no celery on the path, even a broken script could connect to nothing.
    done = subprocess.run([DEPLOY / "start-worker"], env={"PATH": ""}, capture_output=True)
    assert done.returncode != 0
    assert b"CELERY_BROKER_URL" in done.stderr


def start_worker(home, watchlist):
    environment = os.environ | {
        "QUANT_PIPELINE_HOME": str(home),
        "QUANT_PIPELINE_WATCHLIST": watchlist,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    # A process for each run would spend most of the test importing torch.
    command = [DEPLOY / "start-worker", "--max-tasks-per-child", "10", "--loglevel", "info"]
    return running(command, home.with_suffix(".log"), env=environment)


def backfill(url, models):
    keys = [str(partition_key(model, format)) for model in models for format in FORMATS]
    assets = ", ".join(f'{{path: ["{name}"]}}' for name in ASSETS)
    params = f"{{assetSelection: [{assets}], partitionNames: {json.dumps(keys)}}}"
    answer = graphql(
        url, f"mutation {{launchPartitionBackfill(backfillParams: {params}) {{__typename}}}}"
    )
    assert answer["launchPartitionBackfill"]["__typename"] == "LaunchBackfillSuccess"


@pytest.mark.slow
def test_a_backfill_across_two_workers_into_s3(minio, home, quick, text, tmp_path, monkeypatch):
    bucket = files.locate(minio.new_bucket())
    models = [str(bucket / f"model-{seed}") for seed in range(2)]
    for seed in range(2):
        for path in build_tiny_model("llama", tmp_path / str(seed), seed=seed).iterdir():
            files.upload(path, bucket / f"model-{seed}" / path.name)
    files.upload(text, bucket / "text.jsonl")
    defaults = {**quick, "formats": FORMATS, "calibration": "./text.jsonl"}
    files.write_json(bucket / "watch.yaml", {"defaults": defaults, "models": models})
    (home / "dagster").mkdir(parents=True)
    shutil.copy(DEPLOY / "dagster.yaml", home / "dagster")

    with ExitStack() as stack:
        broker = stack.enter_context(redis(tmp_path))
        monkeypatch.setenv("CELERY_BROKER_URL", broker)
        monkeypatch.setenv("CELERY_RESULT_BACKEND", broker)
        monkeypatch.setenv("DAGSTER_POSTGRES_URL", stack.enter_context(postgres()))
        monkeypatch.setenv("QUANT_PIPELINE_STORE", str(bucket / "store"))
        seen = subprocess.check_output([sys.executable, "-c", BROKER], cwd=DEPLOY, text=True)
        assert seen.split() == [broker, broker]

        instance = stack.enter_context(open_instance())
        workers = [tmp_path / "one", tmp_path / "other"]
        for worker in workers:
            # Only the workers get the watch list, or the sensor would get in before the backfill.
            stack.enter_context(start_worker(worker, str(bucket / "watch.yaml")))
        for model in models:
            add_model(instance, model)
        with running_ui([sys.executable, "-m", "quant_pipeline"], tmp_path / "ui.log") as url:
            backfill(url, models)
            ended = dg.RunsFilter(
                statuses=[dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.FAILURE]
            )
            wait_for(lambda: instance.get_runs_count(ended) == 4, seconds=2400, pause=1)
        assert [run.status.value for run in instance.get_runs()] == ["SUCCESS"] * 4

    assert all("succeeded" in worker.with_suffix(".log").read_text() for worker in workers)
    releases = all_current(Store())
    assert {(r.model, r.format) for r in releases} == {(m, f) for m in models for f in FORMATS}
    for release in releases:
        assert release.checkpoints["compressed-tensors"].startswith(f"{bucket}")
        assert list(Store().open(release.stage, release.key).folder.glob("*/*.safetensors"))
