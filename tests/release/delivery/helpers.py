"""Small releases, and one way to fill, read and edit each kind of output."""

import os
from pathlib import Path

import pytest

from quant_pipeline.fs import files
from quant_pipeline.release.delivery.record import RECORD, Sender
from quant_pipeline.schema.findings import Outcome

KINDS = ["folder", "hub", pytest.param("s3", marks=pytest.mark.slow)]


def sender(is_trial=False, **owner):
    return Sender({"model": "org/tiny", "format": "fp8", "source": "0123abcd"} | owner, is_trial)


SENDER = sender()


def build_release(store, label, shards=2):
    def make(folder):
        (folder / "layout").mkdir()
        weights = [f"layout/{number + 1}.safetensors" for number in range(shards)]
        for name in (*weights, "layout/README.md", "report.html"):
            (folder / name).write_text(f"{label} {name}")
        (folder / "layout/recipe.yaml").write_text(f"model: org/tiny\nformat: fp8\n# {label}")
        for name in files.list_files(folder):
            (folder / name).chmod(0o444)
        return Outcome()

    return store.build("release", {"label": label}, make)


def contents(folder):
    return {name: (folder / name).read_bytes() for name in files.list_files(folder)}


class Folder:
    """Names are relative to the checkpoint that is being served."""

    layout = "layout"

    def __init__(self, url):
        self.url, self.root = url, files.locate(url) / "fp8"
        self.record = self.root / RECORD

    def checkpoint(self):
        return self.root / self.layout

    def everything(self):
        return contents(self.root.parent)

    def served(self):
        return contents(self.checkpoint())

    def write(self, name, content):
        path = self.record if name == RECORD else self.checkpoint() / name
        before = path.stat() if isinstance(path, Path) and path.exists() else None
        path.write_bytes(content)
        if before:
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def read_record(self):
        return self.record.read_bytes()

    def delete(self, name):
        (self.checkpoint() / name).unlink()


class Bucket(Folder):
    def __init__(self, url):
        super().__init__(url)
        self.record = self.root / "current.json"

    def checkpoint(self):
        return files.locate(files.read_json(self.record)["checkpoints"][self.layout])


class Repository:
    url = "hf://me/tiny"

    def __init__(self, hub):
        self.hub = hub

    def everything(self):
        return self.hub.files("me/tiny")

    def served(self):
        others = (RECORD, ".gitattributes", "report.html")
        return {name: data for name, data in self.everything().items() if name not in others}

    def write(self, name, content):
        self.hub.commit("me/tiny", self.everything() | {name: content})

    def read_record(self):
        return self.everything()[RECORD]

    def delete(self, name):
        self.hub.commit("me/tiny", {k: v for k, v in self.everything().items() if k != name})


def new_output(kind, request):
    if kind == "hub":
        return Repository(request.getfixturevalue("hub"))
    if kind == "s3":
        return Bucket(request.getfixturevalue("minio").new_bucket() + "/out")
    return Folder(str(request.getfixturevalue("tmp_path") / "out"))
