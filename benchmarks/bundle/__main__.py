"""Write the bundle: the project, its GPU tests and benchmark, and the wheels that they need.

python -m benchmarks.bundle build/gpu-bundle.pyz [--python 3.12]
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import zipapp
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
MAX_BYTES = 60 * 2**20
PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64")


def pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def gather(folder: Path, python: str) -> None:
    """Fill `folder` with the bundle's files. Python runs its `__main__.py`."""
    shutil.copy(HERE / "start.py", folder / "__main__.py")
    (folder / "python-version").write_text(python)
    ignored = shutil.ignore_patterns("__pycache__")
    for name in ("benchmarks", "tests"):
        shutil.copytree(ROOT / name, folder / "project" / name, ignore=ignored)
    shutil.copy(ROOT / "pyproject.toml", folder / "project")
    pip(
        *("download", "--no-deps", "--only-binary=:all:", f"--python-version={python}"),
        *(f"--platform={platform}" for platform in PLATFORMS),
        *("--requirement", HERE / "wheels.txt", "--constraint", ROOT / "constraints.txt"),
        *("--dest", folder / "wheels"),
    )
    # The wheel is built from a source archive, so that it holds no stale files from build/.
    with tempfile.TemporaryDirectory() as built:
        build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", built, ROOT]
        subprocess.run(build, check=True, stdout=subprocess.DEVNULL)
        shutil.copy(next(Path(built).glob("*.whl")), folder / "wheels")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--python", default="3.12", help="The GPU machine's Python version.")
    args = parser.parse_args()
    args.bundle.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        gather(Path(folder), args.python)
        zipapp.create_archive(folder, args.bundle, compressed=True)
    size = args.bundle.stat().st_size
    if size > MAX_BYTES:
        args.bundle.unlink()
        raise SystemExit(f"The bundle would take {size / 2**20:.0f} MiB. Shorten wheels.txt.")
    print(f"Wrote {size / 2**20:.0f} MiB. On the GPU machine, run: python3 {args.bundle.name}")


if __name__ == "__main__":
    main()
