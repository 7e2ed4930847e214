"""An output that version 0.1.0 filled is still ours, although its record has no digests.

`outputs.json` has the records that 0.1.0 wrote when it delivered the recorded home's first fp8
release. The files beside them are that release's own.
"""

import json
import shutil
import time
from pathlib import Path

import pytest

from quant_pipeline.errors import Refusal
from quant_pipeline.fs import files
from quant_pipeline.release.delivery.outputs import deliver
from quant_pipeline.release.delivery.record import RECORD
from quant_pipeline.schema.request import Request
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import history
from tests.compatibility.home import MODEL, RECORDS, unpack
from tests.release.delivery.helpers import KINDS, new_output
from tests.servers import minio as minio
from tests.writable_hub import hub as hub

RECORDED, LAYOUT = RECORDS / "0.1.0", "compressed-tensors"


def fill(kind, output, release):
    """Writes the files and then the record, as 0.1.0 did."""
    text = (RECORDED / "outputs.json").read_text().replace("OUTPUT", output.url)
    record = json.loads(text)[kind]
    if kind == "hub":
        held = {
            n.removeprefix(f"{LAYOUT}/"): (release.folder / n).read_bytes() for n in release.files
        }
        held[RECORD] = json.dumps(record).encode()
        commit = output.hub.commit("me/tiny", held, private=True)
        output.hub.titles[commit] = f"Release {MODEL} in fp8"
        return
    if kind == "folder":
        shutil.copytree(release.folder, output.root)
    for name in release.files:
        if kind == "folder":
            (output.root / name).chmod(0o644)
        else:
            files.upload(
                release.folder / name, output.root / f"release-{release.folder.name}/{name}"
            )
    files.write_json(output.record, record)


@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_an_old_output_is_replaced_unless_it_was_edited(kind, is_stored, tmp_path, request):
    unpack(RECORDED, tmp_path)
    store, output = Store(str(tmp_path / "home/store")), new_output(kind, request)
    first, second = history(store, MODEL, "fp8")
    old, new = (store.open(one.stage, one.key) for one in (first, second))
    output.layout = LAYOUT
    fill(kind, output, old)
    if not is_stored:
        shutil.rmtree(old.folder.parent)
    elif kind == "folder":  # Moving it to another disk leaves only the digests to go by.
        time.sleep(0.02)
        shutil.copytree(Path(output.root).rename(tmp_path / "moved"), output.root)

    def send(**changes):
        asked = Request(**second.request | {"output": output.url} | changes)
        deliver(store, asked, new, second.facts["layouts"])

    if kind != "folder":  # A folder is known by its recipe.yaml, which this release predates.
        with pytest.raises(Refusal, match=f"holds {MODEL} in fp8"):
            send(model="tiny/other")
    time.sleep(0.02)  # Past a tick of the clock that stamps files.
    output.write("README.md", edited := output.served()["README.md"].swapcase())
    with pytest.raises(Refusal, match=r"README\.md in .* has been changed"):
        send()
    assert output.served()["README.md"] == edited

    output.delete("README.md")
    send()
    assert output.served()["README.md"] == (new.folder / LAYOUT / "README.md").read_bytes()
