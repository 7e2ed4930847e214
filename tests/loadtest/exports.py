"""Real exports of small models, and ways to damage them."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from quant_pipeline.calibration.calibrate import calibrate
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.data.dataset import save_tokens
from quant_pipeline.engines.contract import COMPRESSED_TENSORS
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.export.checkpoint import write_checkpoint
from quant_pipeline.loadtest.load_test import load_test
from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.models.twin_sizes import VOCABULARY
from quant_pipeline.planning.feasibility import make_spec
from quant_pipeline.schema.request import Request


@dataclass(frozen=True)
class Export:
    request: Request
    source: Path
    dataset: Path
    codes: Path
    layout: str
    checkpoint: Path

    def load_test(self, out, launchers=None, device="cpu", rehearsal=False, **options):
        request = self.request.model_copy(update=options)
        layouts = dict.fromkeys(request.engine, self.layout)
        inputs = (self.source, self.dataset, self.codes, layouts, {self.layout: self.checkpoint})
        return load_test(request, *inputs, launchers or {}, out, device, rehearsal=rehearsal)

    def damaged(self, folder, tensors=None, config=None):
        """A copy, after `tensors` and `config` have edited those dicts in place."""
        shutil.copytree(self.checkpoint, folder)
        if tensors:
            files = list(folder.glob("*.safetensors"))
            stored = {name: t.clone() for file in files for name, t in load_file(file).items()}
            tensors(stored)
            for file in [*files, *folder.glob("*.safetensors.index.json")]:
                file.unlink()
            save_file(stored, folder / "model.safetensors", {"format": "pt"})
        if config:
            settings = json.loads((folder / "config.json").read_text())
            config(settings)
            (folder / "config.json").write_text(json.dumps(settings))
        return replace(self, checkpoint=folder)


def make_export(
    source, folder, format, layout=COMPRESSED_TENSORS, tokens=None, wider=None, **options
):
    """Calibrate and write, with none of the export's checks. `wider` takes every third group."""
    request = Request(model="m", revision="r", format=format, **{"method": "rtn"} | options)
    if tokens is None:
        tokens = torch.randint(VOCABULARY, (12, 64), generator=torch.Generator().manual_seed(0))
    calibration, held_out = tokens[:-4], tokens[-4:]
    save_tokens(folder / "dataset", {"held_out": held_out})
    spec = make_spec(request, source)
    spec = replace(spec, wider=wider, data_free=spec.data_free and not wider)
    calibrate(source, calibration, spec, folder / "candidates", "cpu")
    codes = Codes(folder / "candidates")
    if wider:
        linears = take_inventory(source).linears
        groups = list(dict.fromkeys(linears[name].group for name in codes.plan))[::3]
        codes = codes.with_plan(
            {name: wider if linears[name].group in groups else format for name in codes.plan}
        )
    codes.save(folder / "codes")
    engines = [parse_engine(name) for name in request.engine]
    write_checkpoint(source, codes, layout, engines, folder / layout)
    return Export(request, source, folder / "dataset", folder / "codes", layout, folder / layout)


def scale_weights(module, factor):
    """An edit that multiplies one linear's weights by a power of two, through its scale."""

    def edit(tensors):
        if f"{module}.weight_global_scale" in tensors:
            tensors[f"{module}.weight_global_scale"] /= factor
        elif f"{module}.weight_scale_2" in tensors:
            tensors[f"{module}.weight_scale_2"] *= factor
        elif tensors[f"{module}.weight_scale"].dtype == torch.uint8:
            tensors[f"{module}.weight_scale"] += factor.bit_length() - 1
        else:
            tensors[f"{module}.weight_scale"] *= factor

    return edit
