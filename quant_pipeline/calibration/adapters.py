"""Convert a LoRA adapter of the original into the one that has the same effect after folding.

A fold rescales a linear layer's weight W to O W I, with diagonal O and I. The adapter adds B A to
W, so B becomes O B and A becomes A I.
"""

import json
from itertools import groupby
from pathlib import Path

from quant_pipeline.calibration.codes import Codes
from quant_pipeline.checkpoint.adapter import CONFIG, WEIGHTS, Adapter, read_adapter
from quant_pipeline.checkpoint.files import read_tensor
from quant_pipeline.checkpoint.writing import write_tensors
from quant_pipeline.models.adapters import adapted_linears
from quant_pipeline.models.inventory import Inventory

# These name the original or the user's own files, and a converted adapter suits neither.
_PROVENANCE = ("base_model_name_or_path", "revision")


def convert_adapter(adapter: Adapter, inventory: Inventory, codes: Codes, out: Path) -> Adapter:
    """Write the converted adapter into `out`, in float32, to avoid a second rounding."""
    tensors = {name: read_tensor(info).float() for name, info in adapter.headers.items()}
    linears = sorted(adapted_linears(adapter, inventory).items(), key=lambda pair: pair[1].layer)
    for layer, pairs in groupby(linears, key=lambda pair: pair[1].layer):
        factors = {linear.name: adapter.factors[module] for module, linear in pairs}
        for fold in codes.folds(layer):
            for a in (factors[name]["A"] for name in fold.link.readers if name in factors):
                tensors[a] = fold.weights(tensors[a])
            if b := factors.get(fold.link.producer, {}).get("B"):
                tensors[b] = fold.activations(tensors[b].T).T.contiguous()
    out.mkdir(parents=True, exist_ok=True)
    write_tensors(out / WEIGHTS, tensors, {"format": "pt"})
    (out / CONFIG).write_text(json.dumps(adapter.config | dict.fromkeys(_PROVENANCE), indent=2))
    return read_adapter(out)
