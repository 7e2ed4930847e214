"""Installed outside the checkout, in a folder whose own packages have the names of ours."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.assets.helpers import ASSETS, as_flags, graphql, json_lines, running_ui

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# Dependencies come from this environment, so nothing is downloaded.
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def call(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that nothing that git ignores can make the tests pass."""
    folder = tmp_path_factory.mktemp("repository")
    listed = call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.splitlines():
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    author = ["-c", "user.name=tests", "-c", "user.email=tests@example.invalid"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        call("git", *words, cwd=folder)
    return folder


def install(package, folder):
    """Install into a new environment, and return its folders of programs and of packages."""
    venv.create(folder / "env", symlinks=True)
    programs = folder / "env/bin"
    (packages,) = (folder / "env/lib").glob("python*/site-packages")
    # A path in a .pth file doesn't bring that folder's own, and so not the editable install.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip = [programs / "python", "-m", "pip", "install", "--ignore-installed", "--no-compile"]
    call(*pip, *OFFLINE, package, cwd=folder)
    return programs, packages


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    # The wheel is built through the source distribution, which must hold all that it needs.
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    return install(next(folder.glob("*.whl")), folder)


def test_a_git_url_installs_the_same_files_as_the_wheel(repository, from_wheel, tmp_path):
    def installed(programs, packages):
        files = [path for path in packages.rglob("*") if path.is_file()]
        return {path.name for path in programs.iterdir()}, {
            path.relative_to(packages): path.read_bytes()
            for path in files
            if path.parent.suffix != ".dist-info" and path.suffix != ".pyc"
        }

    assert installed(*install(f"git+{repository.as_uri()}", tmp_path)) == installed(*from_wheel)


def test_run_and_ui_work(from_wheel, model, quick, tmp_path, monkeypatch):
    programs, packages = from_wheel
    assert not (packages / "assets").exists() and not (packages / "resources").exists()

    for name in ("assets", "resources"):
        (tmp_path / "project" / name).mkdir(parents=True)
        (tmp_path / "project" / name / "__init__.py").write_text("raise SystemExit('not ours')")
    monkeypatch.chdir(tmp_path / "project")
    where = "import quant_pipeline.assets.automation as a; print(a.__file__)"
    assert call(programs / "python", "-c", where).startswith(str(packages))

    # A store of its own, so that the installed code makes everything.
    monkeypatch.setenv("QUANT_PIPELINE_HOME", str(tmp_path / "home"))
    shown = call(programs / "quant-pipeline", "run", model, *as_flags(quick), "--json")
    (result,) = json_lines(shown)
    assert result["status"] == "published"

    with running_ui([programs / "quant-pipeline"], tmp_path / "ui.log") as url:
        found = graphql(
            url, "{assetNodes {assetKey {path}} runsOrError {...on Runs {results {id}}}}"
        )
    assert {node["assetKey"]["path"][0] for node in found["assetNodes"]} == set(ASSETS)
    assert {"id": result["run_id"]} in found["runsOrError"]["results"]
