"""Every asset is partitioned by model and format."""

import dagster as dg

from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = "models"

models = dg.DynamicPartitionsDefinition(name=MODELS)
formats = dg.StaticPartitionsDefinition(list(FORMATS))
partitions = dg.MultiPartitionsDefinition({"model": models, "format": formats})


def partition_key(model: str, format: str) -> dg.MultiPartitionKey:
    # Dagster joins the dimensions with "|", reads "..." as a range, and drops such keys silently.
    if "|" in model or "..." in model or not model.isprintable():
        raise Refusal(
            f"{model!r} can't name a partition: it holds '|', '...' or a control character.",
            "Rename the folder.",
        )
    return dg.MultiPartitionKey({"model": model, "format": format})


def parse_partition(key: str) -> tuple[str, str]:
    """Return the model and format of a key such as `fp8|org/model`."""
    format, model = key.split("|", 1)
    return model, format


def add_model(instance: dg.DagsterInstance, model: str) -> None:
    instance.add_dynamic_partitions(MODELS, [model])


@dg.sensor(
    description="Adds a small demo model to an instance that has none, once.",
    default_status=dg.DefaultSensorStatus.RUNNING,
    minimum_interval_seconds=3600,
)
def demo_model(context: dg.SensorEvaluationContext) -> dg.SensorResult:
    if context.cursor or context.instance.get_dynamic_partitions(MODELS):
        return dg.SensorResult(skip_reason="There are models already.", cursor="seeded")
    return dg.SensorResult(
        dynamic_partitions_requests=[models.build_add_request([DEMO_MODEL])], cursor="seeded"
    )
