"""The source is what `from_pretrained` would load, wherever it is kept."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import save
from transformers import AutoModelForCausalLM

from quant_pipeline.checkpoint.files import (
    implied_dtype,
    read_headers,
    read_tensor,
    shard_findings,
    tensor_names,
)
from quant_pipeline.checkpoint.weight_files import INDEX, SINGLE
from quant_pipeline.errors import Refusal
from quant_pipeline.fs import files
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.hub.fetch import content_digest, fetch_config, fetch_model, resolve_model
from quant_pipeline.models.reconcile import reconcile_source
from quant_pipeline.models.skeleton import build_skeleton
from tests.mock_hub import hub as hub
from tests.mock_hub import model_files
from tests.servers import minio as minio
from tests.tiny_models import build_tiny_model

MODULES = [{"path": ""}, {"path": "1_Pooling"}, {"path": "./2_Dense"}, {"path": "3_Normalize"}]


@pytest.fixture(params=["folder", "hub", pytest.param("s3", marks=pytest.mark.slow)])
def place(request, hub, tmp_path):
    """Puts files where a model may be, and pins them."""

    def put(contents):
        if request.param == "hub":
            hub.commit("org/model", contents)
            return resolve_model("org/model")
        folder = tmp_path / "placed"
        shutil.rmtree(folder, ignore_errors=True)
        if request.param == "s3":
            folder = files.locate(request.getfixturevalue("minio").new_bucket() + "/model")
        for name, content in contents.items():
            if request.param == "folder":
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return resolve_model(str(folder))

    return put


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(**options):
        folder = build_tiny_model("llama", tmp_path_factory.mktemp("saved"), **options)
        return {file.name: file.read_bytes() for file in folder.iterdir()}

    return save


def with_config(contents, **changes):
    config = json.loads(contents["config.json"]) | changes
    return contents | {"config.json": json.dumps(config).encode()}


def naming(contents, name, content):
    return with_config(contents, transformers_weights=name) | {name: content}


# Of a model in one file, and another in shards.
MIXTURES = {
    "old shards": lambda one, sharded: sharded | one,
    "old index": lambda one, sharded: one | {INDEX: sharded[INDEX]},
    "damaged index": lambda one, _: one | {INDEX: b"{"},
    "stray file": lambda one, sharded: sharded | {"z.safetensors": one[SINGLE]},
    "named file": lambda one, sharded: (
        naming(sharded | one, "w/a.safetensors", one[SINGLE]) | {SINGLE: b"unread"}
    ),
    "named index": (
        lambda one, sharded: naming(sharded | one, "a.safetensors.index.json", sharded[INDEX])
    ),
}


@pytest.mark.parametrize("mixture", MIXTURES)
def test_the_weights_are_those_that_transformers_loads(place, saved, tmp_path, mixture):
    contents = MIXTURES[mixture](saved(), saved(sharded=True, seed=1, num_hidden_layers=3))
    whole = tmp_path / "whole"
    for name, content in contents.items():
        (whole / name).parent.mkdir(parents=True, exist_ok=True)
        (whole / name).write_bytes(content)
    loaded = AutoModelForCausalLM.from_pretrained(whole).state_dict()

    ref = place(contents)
    headers = read_headers(fetch_model(ref))
    assert sorted(tensor_names(fetch_config(ref))) == sorted(headers)
    common = loaded.keys() & headers.keys()
    assert len(common) >= 21
    assert all(torch.equal(read_tensor(headers[name]), loaded[name]) for name in common)


def test_an_index_that_lists_the_single_file_adds_to_it(place, saved):
    extra = model_files()[SINGLE].replace(b"model.norm.weight", b"mtp.ennorm.weight")
    index = {"weight_map": {"lm_head.weight": SINGLE, "mtp.ennorm.weight": "mtp.safetensors"}}
    ref = place(saved() | {INDEX: json.dumps(index).encode(), "mtp.safetensors": extra})
    for folder in (fetch_config(ref), fetch_model(ref)):
        assert {"model.norm.weight", "mtp.ennorm.weight"} <= {*tensor_names(folder)}


def test_parts_are_the_models_and_other_folders_are_not(place):
    parts = {
        "modules.json": json.dumps(MODULES).encode(),
        "1_Pooling/config.json": b"{}",
        "2_Dense/model.safetensors": b"weights",
        "processor_config.json": b"{}",
        "qformer_tokenizer/vocab.txt": b"",
        "modeling.py": b"from .codec import load",
        "codec.py": b"def load(config): return config.speech_dir",
        "speech/codec.npz": b"",
    }
    extras = ["onnx/config.json", "checkpoint-5/model.safetensors", "2_Dense/pytorch_model.bin"]
    extras += ["2_Dense/nested/labels.csv", "speech/notes.txt", "train.py", "secrets.json"]
    config = {"speech_dir": "speech", "auto_map": {"AutoModel": "modeling.Model"}}
    plain = model_files(**config, _name_or_path="checkpoint-5") | parts
    digest = content_digest(place(plain))
    assert content_digest(place(plain | {"2_Dense/model.safetensors": b"others"})) != digest
    ref = place(plain | dict.fromkeys(extras, b"extra"))
    assert content_digest(ref) == digest
    assert plain.keys() <= files.list_files(fetch_model(ref)).keys()


def test_an_ordinary_models_digest_is_of_the_files_at_its_top(hub, saved):
    top = saved(sharded=True) | {"params.json": b"{}"}
    extras = ["README.md", "training_args.bin", "onnx/model.onnx", "runs/a/events.out.tfevents"]
    extras += ["trainer_state.json"]
    commit = hub.commit("org/model", top | dict.fromkeys(extras, b"extra"))
    siblings = hub._describe("org/model", commit)["siblings"]
    blobs = {one["rfilename"]: one["blobId"] for one in siblings if one["rfilename"] in top}
    assert content_digest(resolve_model("org/model")) == value_digest(blobs)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_config_without_a_dtype_gets_the_weights(place, saved, dtype, sharded):
    ref = place(with_config(saved(dtype=dtype, sharded=sharded), dtype=None))
    for folder in (fetch_config(ref), fetch_model(ref)):
        assert build_skeleton(folder).dtype == getattr(torch, dtype)
        assert implied_dtype(folder) == {"dtype": dtype}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"adapter_config.json": b"{}", "adapter_model.safetensors": b""}, "merge_and_unload"),
        ({"adapter_config.json": b"{}", "adapter_model.bin": b""}, "merge_and_unload"),
        ({"adapter_config.json": b"{}", SINGLE: None}, "merge_and_unload"),
        ({SINGLE: None, "pytorch_model.bin": b"", "old.safetensors": b""}, "only as pickles"),
        ({SINGLE: None, "model.fp16.safetensors": b""}, "loads no weights"),
        ({SINGLE: None, INDEX: b'{"weight_map": {"a": "b.safetensors"}}'}, "b.safetensors of"),
        ({"config.json": b'{"transformers_weights": "b.safetensors"}'}, "b.safetensors of"),
        ({"config.json": b'{"transformers_weights": "../b.safetensors"}'}, "own folder"),
        ({"config.json": b'{"transformers_weights": "adapter_model.bin"}'}, "own folder"),
        ({"modules.json": b'[{"path": "D"}]', "D/pytorch_model.bin": b""}, "a pickle"),
    ],
)
def test_a_source_that_would_load_otherwise_is_refused(place, changes, words):
    contents = {name: data for name, data in (model_files() | changes).items() if data is not None}
    with pytest.raises(Refusal, match=words):
        fetch_config(place(contents))


def test_a_promised_layer_is_taken_from_a_file_that_no_index_lists(place, saved):
    wanted, one = "model.layers.2.enorm.weight", torch.ones(1)
    others = {
        "predictor.safetensors": {wanted: one},
        "optimizer.safetensors": {f"{wanted}.exp_avg": one},
        "embeddings.safetensors": {"customers": one},
        "old-00001-of-00002.safetensors": {"model.layers.0.input_layernorm.weight": one},
        "old-00002-of-00002.safetensors": {"model.layers.2.hnorm.weight": one},
    }
    listed = with_config(saved(sharded=True), num_nextn_predict_layers=1)
    ref = place(listed | {file: save(tensors) for file, tensors in others.items()})
    expected = {wanted, *json.loads(listed[INDEX])["weight_map"]}
    for folder in (fetch_config(ref), fetch_model(ref)):
        assert {*tensor_names(folder)} == expected
        assert [finding.subject for finding in shard_findings(folder)] == ["predictor.safetensors"]


def test_two_unlisted_files_with_the_same_promised_layer_are_refused(place, saved):
    layer = save({"mtp.norm.weight": torch.ones(1)})
    contents = with_config(saved(), mtp_num_hidden_layers=1)
    with pytest.raises(Refusal, match=r"a\.safetensors and b\.safetensors"):
        fetch_config(place(contents | {"a.safetensors": layer, "b.safetensors": layer}))


def test_shapes_are_reconciled_before_any_weights_are_fetched(place, saved):
    folder = fetch_config(place(with_config(saved(sharded=True), vocab_size=384)))
    with pytest.raises(Refusal, match=r"implies \(384, 128\)"):
        reconcile_source(folder, build_skeleton(folder))


@pytest.mark.slow
def test_a_licence_that_changes_on_s3_is_fetched_again(minio):
    folder = files.locate(minio.new_bucket() + "/model")
    for name, content in (model_files() | {"LICENSE": b"Old.", "NOTICE": b"Old."}).items():
        (folder / name).write_bytes(content)
    ref = resolve_model(str(folder))
    assert (fetch_model(ref) / "NOTICE").exists()
    (folder / "LICENSE").write_bytes(b"New.")
    (folder / "NOTICE").unlink()

    assert resolve_model(str(folder)) == ref
    for copy in (fetch_config(ref), fetch_model(ref)):
        assert (copy / "LICENSE").read_bytes() == b"New." and not (copy / "NOTICE").exists()
