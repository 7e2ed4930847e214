import pytest

from quant_pipeline.checkpoint.names import FUSIONS
from quant_pipeline.inspector.files.fusion import check_fusion
from quant_pipeline.inspector.files.scales import Scales
from quant_pipeline.inspector.stored import StoredCheckpoint
from tests.inspector.helpers import caught


@pytest.mark.parametrize("row", FUSIONS, ids=lambda row: "+".join(row.members))
def test_unequal_global_scales_in_any_group(checkpoint, row):
    made, mlp = checkpoint("nvfp4"), "model.layers.0.mlp"
    first, last = (f"model.layers.0.extra.{leaf}" for leaf in (row.members[0], row.members[-1]))
    with made.json() as config:
        config["model_type"] = row.models.replace("*", "_text")
    with made.tensors() as tensors:
        for old, new in ((f"{mlp}.gate_proj", first), (f"{mlp}.up_proj", last)):
            tensors |= {n.replace(old, new): t.clone() for n, t in tensors.items() if old in n}
        tensors[f"{last}.weight_global_scale"] *= 2
    stored = StoredCheckpoint(made.folder)
    (finding,) = check_fusion(stored, Scales(stored).scalars, None)
    assert last in caught([finding], "fused-agree", "layers.0.extra").message
