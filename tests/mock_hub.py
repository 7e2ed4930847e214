"""The parts of the hub's HTTP API that we use, served on loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

import numpy
import pytest
from huggingface_hub import constants
from safetensors.numpy import save

PAGE_SIZE = 100


def model_files(seed=0, **config):
    """The least that passes for a model."""
    weights = save({"model.norm.weight": numpy.full(4, seed, "float32")})
    text = json.dumps({"model_type": "llama", **config}).encode()
    return {"config.json": text, "model.safetensors": weights, "README.md": b"A model."}


def save_files(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return str(folder)


@dataclass
class Repository:
    commits: dict = field(default_factory=dict)
    head: str = ""
    gated: bool = False
    private: bool = False
    broken: bool = False
    parameters: int = 1_000_000
    task: str = "text-generation"


class MockHub:
    def __init__(self):
        self.repositories = {}
        self.requests = []
        # How many more requests are answered before the rate limit bites.
        self.allowance = float("inf")
        self.url = ""

    def commit(self, name, files, **settings):
        repository = self.repositories.setdefault(name, Repository())
        vars(repository).update(settings)
        repository.head = hashlib.sha1(f"{name}{len(repository.commits)}".encode()).hexdigest()
        repository.commits[repository.head] = files
        return repository.head

    def respond(self, method, url, body):
        return self.answer(url)

    def answer(self, url):
        """Status, headers and body."""
        self.requests.append(url)
        self.allowance -= 1
        if self.allowance < 0:
            return 429, {"RateLimit": '"api";r=0;t=120'}, b""
        address = urlsplit(url)
        parts = [unquote(part) for part in address.path.strip("/").split("/")]
        if parts == ["api", "models"]:
            return self._list({key: values[0] for key, values in parse_qs(address.query).items()})
        is_api = parts[0] == "api"
        parts = parts[2:] if is_api else parts
        typed = "/".join(parts[:2]).lower()
        name = next((name for name in self.repositories if name.lower() == typed), None)
        if name is None:
            return 401, {}, b""
        repository = self.repositories[name]
        if repository.broken:
            return 500, {}, b""
        if parts[2:] == ["auth-check"]:
            return (401, {"X-Error-Code": "GatedRepo"}, b"") if repository.gated else (200, {}, b"")
        commit = repository.head if parts[3:4] in ([], ["main"]) else parts[3]
        if commit not in repository.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if is_api:
            return 200, {}, json.dumps(self._describe(name, commit)).encode()
        if repository.gated:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        content = repository.commits[commit].get("/".join(parts[4:]))
        if content is None:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}, content

    def _describe(self, name, commit):
        repository = self.repositories[name]
        files = repository.commits[commit]
        return {
            "id": name,
            "sha": commit,
            "private": repository.private,
            "gated": repository.gated and "manual",
            "pipeline_tag": repository.task,
            "config": json.loads(files.get("config.json", "{}")),
            "safetensors": {"parameters": {}, "total": repository.parameters},
            "siblings": [
                {"rfilename": file, "blobId": hashlib.sha1(data).hexdigest(), "size": len(data)}
                for file, data in files.items()
            ],
        }

    def _list(self, query):
        names = [
            n for n in self.repositories if n.lower().startswith(query["author"].lower() + "/")
        ]
        start = int(query.get("cursor", 0))
        page = [self._describe(n, self.repositories[n].head) for n in names[start:][:PAGE_SIZE]]
        headers = {}
        if start + PAGE_SIZE < len(names):
            following = urlencode({**query, "cursor": start + PAGE_SIZE})
            headers["Link"] = f'<{self.url}/api/models?{following}>; rel="next"'
        return 200, headers, json.dumps(page).encode()


@contextmanager
def serve(answer):
    """Serve `answer(method, path, body) -> (status, headers, body)`, and yield the URL."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = answer(self.command, self.path, sent)
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_GET = do_HEAD = do_POST = do_PUT = respond

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock that this process's hub client talks to, with a home and a cache of its own."""
    yield from talking_to(MockHub(), tmp_path, monkeypatch)


def talking_to(mock, tmp_path, monkeypatch):
    with serve(mock.respond) as mock.url:
        monkeypatch.setenv("QUANT_PIPELINE_HOME", str(tmp_path / "home"))
        monkeypatch.setattr(constants, "ENDPOINT", mock.url)
        template = mock.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield mock
