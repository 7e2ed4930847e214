"""The mock hub, taking releases too, as huggingface_hub's hf_api.py, _commit_api.py and lfs.py
send them. Large files come by Git LFS, and not by Xet."""

import base64
import hashlib
import json
import re

import pytest
from huggingface_hub import constants

from tests.mock_hub import MockHub, talking_to


class WritableHub(MockHub):
    def __init__(self):
        super().__init__()
        self.writable = {"me"}
        self.large_files = {}
        self.uploads = []
        self.titles = {}
        self.has_private_quota = True
        # Called with each large file's digest, before it is kept. It may return a status.
        self.on_upload = self.on_commit = lambda *_: None

    def files(self, name):
        return self.repositories[name].commits[self.repositories[name].head]

    def respond(self, method, url, body):
        routes = {
            r"/api/models/(.+)/commits/\w+": self._history,
            r"/api/repos/create": self._create,
            r"/api/validate-yaml": lambda body: {"errors": [], "warnings": []},
            r"/api/models/(.+)/auth-check/write": self._may_write,
            r"/api/models/(.+)/settings": self._settings,
            r"/api/models/(.+)/preupload/main": self._upload_modes,
            r"/api/models/(.+)/commit/main": self._commit,
            r"/(.+)\.git/info/lfs/objects/batch": self._batch,
            r"/large/(\w+)": self._keep,
        }
        for pattern, route in routes.items():
            if found := re.fullmatch(pattern, url):
                reply = route(*found.groups(), body)
                status, value = (reply, {}) if isinstance(reply, int) else (200, reply)
                status = 403 if "error" in value else status
                value = value | {"url": f"{self.url}/me/made"} if route == self._create else value
                return status, {"Content-Type": "application/json"}, json.dumps(value).encode()
        return self.answer(url)

    def _describe(self, name, commit):
        described = super()._describe(name, commit)
        for file in described["siblings"]:
            if file["rfilename"].endswith(".safetensors"):
                digest = hashlib.sha256(self.repositories[name].commits[commit][file["rfilename"]])
                file["lfs"] = {"size": file["size"], "sha256": digest.hexdigest(), "pointerSize": 1}
        return described

    def _history(self, name, body):
        same = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "message": ""}
        commits = reversed(self.repositories[name].commits)
        return [same | {"id": one, "title": self.titles.get(one, "Update")} for one in commits]

    def _create(self, body):
        asked = json.loads(body)
        name = f"{asked['organization']}/{asked['name']}"
        if asked["organization"] not in self.writable:
            return 403
        if name in self.repositories:
            return 409
        self.commit(name, {".gitattributes": b""}, private=asked["visibility"] == "private")
        return {}

    def _may_write(self, name, body):
        return {} if name.partition("/")[0] in self.writable else 403

    def _settings(self, name, body):
        self.repositories[name].private = json.loads(body)["visibility"] == "private"
        return {}

    def _upload_modes(self, name, body):
        def mode(path):
            held, is_large = self.files(name).get(path), path.endswith(".safetensors")
            as_blob = b"blob %d\0%s" % (len(held or b""), held or b"")
            digest = hashlib.sha256(held or b"") if is_large else hashlib.sha1(as_blob)
            known = {"oid": digest.hexdigest()} if held is not None else {}
            return known | {"uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False}

        return {"files": [one | mode(one["path"]) for one in json.loads(body)["files"]]}

    def _batch(self, name, body):
        def actions(oid):
            upload = {"upload": {"href": f"{self.url}/large/{oid}"}}
            return {} if oid in self.large_files else {"actions": upload}

        if self.repositories[name].private and not self.has_private_quota:
            return {"error": "Private repository storage limit reached"}
        return {"objects": [one | actions(one["oid"]) for one in json.loads(body)["objects"]]}

    def _keep(self, oid, body):
        if status := self.on_upload(oid):
            return status
        assert hashlib.sha256(body).hexdigest() == oid
        self.large_files[oid] = body
        self.uploads.append(oid)
        return {}

    def _commit(self, name, body):
        if status := self.on_commit():
            return status
        header, *lines = map(json.loads, body.splitlines())
        if header["value"]["parentCommit"] != self.repositories[name].head:
            return 412
        files = dict(self.files(name))
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind == "lfsFile":
                files[value["path"]] = self.large_files[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        commit = self.commit(name, files)
        self.titles[commit] = header["value"]["summary"]
        return {"commitUrl": f"{self.url}/{name}/commit/{commit}", "commitOid": commit}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Other processes talk to it too."""
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    for mock in talking_to(WritableHub(), tmp_path, monkeypatch):
        monkeypatch.setenv("HF_ENDPOINT", mock.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
        monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield mock
