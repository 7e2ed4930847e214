"""`check` on a hub id, against a mock that also serves the ranges of bytes that the hub does."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import HfFileSystem, constants

from quant_pipeline.errors import Refusal
from quant_pipeline.fs.files import list_files
from quant_pipeline.inspector.checkpoint import check_checkpoint
from tests.inspector.helpers import caught
from tests.mock_hub import hub as hub

NAME = "org/quantized"


@pytest.fixture
def served(hub, monkeypatch):
    """The sizes of the answers that held part of a weights file."""
    sizes = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(self.path)
            if status == 200 and re.search("/tree/|/paths-info/", self.path):
                entries = [
                    {"type": "file", "path": one["rfilename"], "size": one["size"], "oid": "0"}
                    for one in json.loads(body)["siblings"]
                ]
                body = json.dumps(entries).encode()
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                status, body = 206, body[int(span[1]) : int(span[2]) + 1]
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                sizes.extend([len(body)] * self.path.endswith(".safetensors"))
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(hub.url, url)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        HfFileSystem.clear_instance_cache()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield sizes
        server.shutdown()
        HfFileSystem.clear_instance_cache()


def test_only_headers_and_scales_are_fetched(checkpoint, hub, served):
    made = checkpoint("mxfp4", model=(("vocab_size", 40_000),))
    with made.tensors() as tensors:
        tensors["model.layers.1.mlp.up_proj.weight_scale"][0, 0] = 255
    hub.commit(NAME, {file.name: file.read_bytes() for file in made.folder.iterdir()})
    caught(check_checkpoint(NAME), "scales-finite", "layers.1.mlp.up_proj")
    assert sum(served) < (made.folder / "model.safetensors").stat().st_size / 3


def test_deep_downloads_the_weights(healthy, hub, served):
    made = healthy("mxfp4")
    hub.commit(NAME, {file.name: file.read_bytes() for file in made.folder.iterdir()})
    assert check_checkpoint(f"https://huggingface.co/{NAME}", deep=True) == made.check(deep=True)
    with pytest.raises(Refusal, match="neither a folder nor a model"):
        check_checkpoint("org/mistyped")


@pytest.mark.parametrize("deep", [False, True])
def test_a_repository_is_read_as_its_folder_would_be(checkpoint, hub, served, deep):
    made = checkpoint("fp8")
    extras = {
        "model.safetensors.index.json": {"weight_map": {"a": "gone.safetensors"}},
        "modules.json": [{"path": "1_Pooling"}, {"path": "2_Dense"}],
        "1_Pooling/config.json": {},
    }
    (made.folder / "1_Pooling").mkdir()
    for name, value in extras.items():
        (made.folder / name).write_text(json.dumps(value))
    hub.commit(NAME, {name: (made.folder / name).read_bytes() for name in list_files(made.folder)})
    findings = check_checkpoint(NAME, deep=deep)
    assert findings == made.check(deep=deep)
    caught(findings, "weights-kept", "index.json", "warning")
    assert [one.subject for one in findings if one.rule == "tokenizer-kept"] == ["2_Dense"]
