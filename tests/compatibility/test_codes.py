"""Codes open in each of their stored formats, even if one calibration has both."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from quant_pipeline.calibration.calibrate import calibrate
from quant_pipeline.calibration.codes import Codes, FittedLayer, layer_file, write_layer
from quant_pipeline.errors import Refusal
from tests.compatibility.home import RECORDS, unpack

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
INT4 = [0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1]
EVERY_NIBBLE = bytes.fromhex("1032547698badcfe")


def describe(folder, format, version):
    recipe = {"format": format, "method": "rtn", "linears": ["a"], "int4_group": 32}
    fields = {"format_version": version, "recipe": recipe, "plan": {"a": format}, "layer_count": 1}
    (folder / "codes.json").write_text(json.dumps(fields))


@pytest.mark.parametrize(
    ("format", "values", "dtype", "quarters"),
    [
        ("nvfp4", E2M1, torch.float8_e4m3fn, "2828"),
        ("mxfp4", E2M1, torch.uint8, "7d"),
        ("int4_awq", INT4, torch.bfloat16, "803e"),
    ],
)
def test_the_bytes_of_format_2_keep_their_meaning(tmp_path, format, values, dtype, quarters):
    stored = {
        f"{format}/a/codes": torch.tensor([[*EVERY_NIBBLE * 2]], dtype=torch.uint8),
        f"{format}/a/block_scales": torch.tensor([[*bytes.fromhex(quarters)]]).byte().view(dtype),
    }
    save_file(stored, layer_file(tmp_path, 0), {"facts": "{}"})
    describe(tmp_path, format, 2)
    weight = Codes(tmp_path).layer(0).weights["a"]
    assert torch.equal(weight.dequantize(), torch.tensor([values * 2]) / 4)
    write_layer(tmp_path / "again", FittedLayer([{"a": weight.unpacked()}], {}, {}, {}, {}))
    assert (tmp_path / "again").read_bytes() == layer_file(tmp_path, 0).read_bytes()


def test_a_later_format_is_refused(tmp_path):
    describe(tmp_path, "nvfp4", 3)
    with pytest.raises(Refusal, match="newer"):
        Codes(tmp_path)


def test_a_calibration_that_was_begun_in_format_1_is_finished(tmp_path):
    unpack(RECORDS / "0.1.0", tmp_path)
    stored = (Codes(f.parent) for f in sorted(tmp_path.glob("home/*/*/calibration/*/*/codes.json")))
    old = next(codes for codes in stored if codes.spec.format == "nvfp4")
    work = shutil.copytree(old.folder, tmp_path / "work")
    layer_file(work, 1).unlink()
    tokens = torch.randint(300, (4, 32), generator=torch.Generator().manual_seed(0))
    assert calibrate(tmp_path / "model", tokens, old.spec, work, "cpu").passed
    assert layer_file(work, 0).read_bytes() == layer_file(old.folder, 0).read_bytes()
    key = "nvfp4/model.layers.{}.mlp.up_proj/codes"
    dtypes = [load_file(layer_file(work, index))[key.format(index)].dtype for index in (0, 1)]
    assert dtypes == [torch.float8_e4m3fn, torch.uint8]
