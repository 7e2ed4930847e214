"""`--recipe` finds the very text that a release was calibrated on."""

import pytest

from quant_pipeline.cli.remake import recipe_request
from quant_pipeline.data.dataset import source_identity
from quant_pipeline.data.hub import HubDataset
from quant_pipeline.data.sources import open_source
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.digests import file_digest, value_digest
from quant_pipeline.hub.fetch import resolve_model
from quant_pipeline.hub.names import alias
from quant_pipeline.release.recipe_file import RecipeFile, Text
from quant_pipeline.schema.request import Options
from quant_pipeline.watch.entries import Watchlist
from tests.assets.conftest import model as model
from tests.data.helpers import write_jsonl

SIZE = {"samples": 4, "length": 32}


@pytest.fixture
def find(model, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANT_PIPELINE_HOME", str(tmp_path / "home"))

    def find(name, pin, **more):
        recipe = RecipeFile(
            recipe_version=1,
            model=model.name,
            kept_in="folder",
            revision=resolve_model(str(model)).revision,
            format="fp8",
            options={"calibration": [name], "evaluation": name, **SIZE, **more},
            text=Text(digest="", calibration=[pin], evaluation=pin),
            made_on="1 x cpu",
            libraries={},
        )
        _, options = recipe_request(recipe, tmp_path, str(model), {}, Watchlist())
        assert options.calibration == [options.evaluation]
        return options.evaluation

    return find


@pytest.mark.parametrize(("config", "split"), [(None, None), ("en", None), (None, "test")])
def test_a_hub_data_set_is_read_at_the_recorded_commit(find, config, split):
    pin = {"hub": "org/texts", "commit": "c" * 40, "config": config, "split": split}
    found = open_source(find("org/texts@main", pin))
    assert found == HubDataset("org/texts", "c" * 40, config, split)


def test_images_are_pinned_beside_a_column_that_the_recipe_gives_by_its_alias(find, tmp_path):
    row = {"long": "A cat that sits on a warm mat.", "short": "A cat that sits and then sleeps."}
    file = write_jsonl(tmp_path / "a.jsonl", [row | {"image": "cat.png"}])
    pin = source_identity(str(file), Options(column="long", **SIZE), with_images=True)
    assert "images" in pin and find(file.name, pin, column=alias("long")) == str(file)


def test_changed_images_are_refused_if_the_pin_covers_them(find, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": "A cat.", "image": "cat.png"}])
    (tmp_path / "cat.png").write_bytes(b"One picture")
    pin = source_identity(str(file), Options(**SIZE), with_images=True)
    assert find(file.name, pin) == str(file)
    (tmp_path / "cat.png").write_bytes(b"Another one")
    with pytest.raises(Refusal, match="has changed"):
        find(file.name, pin)
    # Version 0.1.0 pinned only the data file.
    old = {"name": file.name, "files": value_digest({file.name: file_digest(file)})}
    assert find(file.name, old) == str(file)
