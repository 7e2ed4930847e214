"""deploy/kubernetes against the schemas of Dagster and dagster-k8s. No cluster is involved."""

from pathlib import Path

import pytest
import yaml
from dagster._config import validate_config
from dagster._core.instance.config import dagster_instance_config_schema
from pydantic.alias_generators import to_snake

k8s = pytest.importorskip("dagster_k8s")

VALUES = Path(__file__).parents[2] / "deploy" / "kubernetes" / "values.yaml"


def renamed(values):
    """The chart passes values on as they are, under snake-case names."""
    return {to_snake(name): value for name, value in values.items()}


def job_for(text):
    """The Kubernetes job that dagster-k8s makes of these values."""
    from dagster_k8s.job import DagsterK8sJobConfig, UserDefinedDagsterK8sConfig

    launcher = renamed(yaml.safe_load(text)["runLauncher"]["config"]["k8sRunLauncher"])
    launcher["run_k8s_config"] = renamed(launcher["run_k8s_config"])
    from_the_chart = {"instance_config_map": "instance", "service_account_name": "dagster"}
    result = validate_config(k8s.K8sRunLauncher.config_type(), launcher | from_the_chart)
    assert result.success, result.errors
    run = UserDefinedDagsterK8sConfig.from_dict(launcher["run_k8s_config"])
    return k8s.construct_dagster_k8s_job(DagsterK8sJobConfig("image"), [], "run", run)


def test_each_run_asks_for_a_gpu():
    pod = job_for(VALUES.read_text()).spec.template.spec
    (container,) = pod.containers
    assert container.resources.limits["nvidia.com/gpu"] == "1"
    assert [toleration.key for toleration in pod.tolerations] == ["nvidia.com/gpu"]
    assert {m.name for m in container.volume_mounts} == {volume.name for volume in pod.volumes}


@pytest.mark.parametrize("name", ["podSpecConfig", "tolerations", "mountPath", "limits"])
def test_a_misspelt_field_would_be_caught(name):
    with pytest.raises(Exception, match=r"(?i)mistake"):
        job_for(VALUES.read_text().replace(name, "mistake"))


def test_the_instances_settings():
    values = yaml.safe_load(VALUES.read_text())
    settings = {
        "concurrency": {part: renamed(values["concurrency"][part]) for part in ("runs", "pools")},
        "run_monitoring": renamed(values["dagsterDaemon"]["runMonitoring"]),
        "telemetry": values["telemetry"],
    }
    result = validate_config(dict(dagster_instance_config_schema()), settings)
    assert result.success, result.errors
