import pytest

from tests.assets.conftest import model as model
from tests.assets.conftest import text as text
from tests.assets.helpers import invoke, json_lines
from tests.integer_layouts import publish


@pytest.fixture(scope="session")
def others(model, tmp_path_factory):
    """The same 4-bit weights in two layouts, and 8-bit ones. Don't modify them."""
    folder = tmp_path_factory.mktemp("others")
    for name, layout, bits in (("gptq", "gptq", 4), ("awq", "awq", 4), ("int8", "gptq", 8)):
        publish(model, folder / name, layout, bits)
    return {path.name: path for path in folder.iterdir()}


@pytest.fixture
def compare(model, text, tmp_path):
    """Run the command with a store of its own. With `rows`, return its JSON by folder name."""

    def run(*checkpoints, more=(), source=model, rows=True):
        words = [word for checkpoint in checkpoints for word in ("--with", checkpoint)]
        words += ["--evaluation", text, "--samples", 6, "--length", 48, "--device", "cpu"]
        words += ["--store", tmp_path / "store", *more, *["--json"] * rows]
        done = invoke("compare", source, *words)
        if not rows:
            return done
        assert done.exit_code == 0, done.stderr
        return {row["checkpoint"].rpartition("/")[2]: row for row in json_lines(done.stdout)}

    return run
