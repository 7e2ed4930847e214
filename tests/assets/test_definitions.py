import subprocess
import sys

import dagster as dg
import pytest

from quant_pipeline.assets.jobs import quantize_job, run_config
from quant_pipeline.assets.partitions import DEMO_MODEL, demo_model, partition_key, partitions
from quant_pipeline.definitions import build_definitions, defs
from quant_pipeline.errors import Refusal
from quant_pipeline.schema.request import Options
from tests.assets.helpers import ASSETS


def test_loading_imports_no_torch_and_warns_of_nothing():
    code = (
        "import sys; from quant_pipeline.definitions import defs; defs.get_repository_def();"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_five_assets_form_a_chain_with_blocking_partitioned_checks():
    upstream = []
    for name in ASSETS:
        asset = defs.resolve_assets_def(name)
        assert [key.to_user_string() for key in asset.dependency_keys] == upstream
        assert asset.partitions_def == partitions
        assert asset.op.pool == "gpu"
        assert asset.get_asset_spec().description
        assert list(asset.check_specs)
        for check in asset.check_specs:
            assert check.blocking and check.description and check.partitions_def == partitions
        upstream = [name]


def test_every_sensor_and_schedule_has_a_description_for_the_ui():
    described = {each.name for each in [*defs.sensors, *defs.schedules] if each.description}
    assert described == {
        *("dead_runs", "demo_model", "new_releases", "nightly", "watch_list_trouble", "webhook")
    }


def test_every_option_is_run_config_and_none_is_required():
    job = defs.resolve_job_def(quantize_job.name)
    dg.validate_run_config(job, {})
    every = Options(samples=4, bits=5.5, kv_cache="fp8", rotate=32).model_dump()
    config = dg.validate_run_config(job, run_config(every, "main"))
    assert config["resources"]["options"]["config"]["concurrency"] == [1, 4, 16]
    with pytest.raises(dg.DagsterInvalidConfigError, match="bitz"):
        dg.validate_run_config(job, run_config({"bitz": 4}))


def test_merging_leaves_the_other_projects_executor_alone():
    theirs = dg.Definitions(executor=dg.multiprocess_executor)
    merged = dg.Definitions.merge(build_definitions(), theirs)
    assert merged.executor is dg.multiprocess_executor
    assert merged.resolve_job_def(quantize_job.name).executor_def.name == "in_process"


def test_a_model_that_dagster_would_drop_is_refused():
    with pytest.raises(Refusal, match="can't name a partition"):
        partition_key("/models/a|b", "fp8")


def test_the_demo_model_is_added_once():
    instance = dg.DagsterInstance.ephemeral()
    first = demo_model(dg.build_sensor_context(instance=instance))
    assert first.dynamic_partitions_requests[0].partition_keys == [DEMO_MODEL]
    # A user who has since removed it doesn't get it back.
    second = demo_model(dg.build_sensor_context(instance=instance, cursor=first.cursor))
    assert not second.dynamic_partitions_requests
