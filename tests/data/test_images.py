"""Chats with images, for a model that sees them."""

import base64
import io
import json
import pickle
import random
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from PIL import Image

from quant_pipeline import api
from quant_pipeline.data.dataset import build_dataset, dataset_identity, load_tokens
from quant_pipeline.data.tokenizer import Tokenizer
from quant_pipeline.engines.contract import COMPRESSED_TENSORS
from quant_pipeline.models.shrink import shrink_config
from quant_pipeline.preflight.rehearsal.twin import byte_tokenizer, random_model
from quant_pipeline.runtime.driver import run_model
from quant_pipeline.runtime.evaluation import compare
from quant_pipeline.runtime.images import load_images
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.runtime.unscored import load_unscored, mask_unscored
from tests.data.helpers import write_jsonl
from tests.preflight.rehearsal.model_types import real_config

TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
ROWS, SIZE = 24, {"samples": 4, "length": 96}
QUESTION = "What is it?"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Each tile is four tokens. An image is five tiles, unless the processor is told otherwise."""
    folder = tmp_path_factory.mktemp("seeing")
    tiles = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    processor = transformers.Idefics3Processor(
        tiles, byte_tokenizer(), image_seq_len=4, chat_template=TEMPLATE
    )
    config = shrink_config(real_config("idefics3"))
    config.vision_config.update({"image_size": 32, "patch_size": 8})
    config.text_config.vocab_size, config.image_token_id = 384, processor.image_token_id
    random_model(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def png(seed):
    file = io.BytesIO()
    Image.frombytes("RGB", (20, 20), random.Random(seed).randbytes(1200)).save(file, "png")
    return file.getvalue()


def answer(seed):
    return "".join(random.Random(seed).choices("etaoinshrdlu", k=30))


def chat(seed, *parts, **more):
    question = {"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}], **more}
    return {"messages": [question, {"role": "assistant", "content": answer(seed)}]}


def data_url(seed):
    return f"data:image/png;base64,{base64.b64encode(png(seed)).decode()}"


SHAPES = {
    "path": lambda i: chat(i, {"type": "image", "path": f"pictures/{i}.png"}),
    "windows path": lambda i: chat(i, {"type": "image", "image": f"pictures\\{i}.png"}),
    "data URL": lambda i: chat(i, {"type": "image_url", "image_url": {"url": data_url(i)}}),
    "ollama": lambda i: chat(i, images=[data_url(i).partition(",")[2]]),
    "column": lambda i: chat(i, {"type": "image"}) | {"images": [f"pictures/{i}.png"]},
    "pair": lambda i: {"Image": f"pictures/{i}.png", "question": QUESTION, "answer": answer(i)},
    "llava": lambda i: {
        "image": f"pictures/{i}.png",
        "conversations": [
            {"from": "human", "value": f"<image>\n{QUESTION}"},
            {"from": "gpt", "value": answer(i)},
        ],
    },
}


def write(folder, row):
    (folder / "pictures").mkdir(parents=True)
    for seed in range(ROWS):
        (folder / "pictures" / f"{seed}.png").write_bytes(png(seed))
    return write_jsonl(folder / "chats.jsonl", map(row, range(ROWS)))


def build(model, file, **size):
    out = file.parent / "dataset"
    return build_dataset(api.Options(calibration=[file], **SIZE | size), model, out, "cpu"), out


@pytest.fixture(scope="module")
def usual(model, tmp_path_factory):
    return build(model, write(tmp_path_factory.mktemp("usual"), SHAPES["path"]))


@pytest.mark.parametrize("shape", [*SHAPES, "parquet"])
def test_every_way_of_giving_an_image_gives_the_same(model, usual, tmp_path, shape):
    if shape == "parquet":
        rows = [SHAPES["pair"](i) | {"Image": {"bytes": png(i), "path": "a"}} for i in range(ROWS)]
        pq.write_table(pa.Table.from_pylist(rows), file := tmp_path / "chats.parquet")
    else:
        file = write(tmp_path, SHAPES[shape])
    outcome, _ = build(model, file)
    assert outcome.findings == [] and outcome.facts["images"]["calibration"] >= 4
    assert all(outcome.facts[key] == usual[0].facts[key] for key in ("digest", "held_out_digest"))


@pytest.mark.parametrize(
    ("image", "words"),
    [
        ("http://127.0.0.1:1/a.png", "URL, which is never fetched"),
        ("s3://bucket/a.png", "URL, which is never fetched"),
        ("pictures/none.png", "there is no file"),
        ("chats.jsonl", "not an image"),
    ],
)
def test_an_image_that_cannot_be_used_leaves_its_text(model, tmp_path, image, words):
    outcome, _ = build(model, write(tmp_path, lambda i: chat(i, {"type": "image", "url": image})))
    (finding,) = outcome.findings
    assert finding.severity == "warning" and words in finding.message
    assert image not in str(outcome).replace(finding.subject, "") and str(tmp_path) not in str(
        outcome
    )
    assert "images" not in outcome.facts and outcome.facts["samples"] == 4


def test_an_image_takes_fewer_tiles_in_a_short_sequence(model, tmp_path):
    for length, reduction in ((256, 0), (32, 1)):
        _, dataset = build(model, write(tmp_path / str(length), SHAPES["path"]), length=length)
        first = load_tokens(dataset, "calibration")[0]
        assert load_images(model, dataset).chats(first).reduction == reduction


def test_a_template_that_takes_only_parts_keeps_plain_text(model, tmp_path):
    _, dataset = build(model, write(tmp_path, chat))
    assert answer(0) in Tokenizer(model).decode(load_tokens(dataset, "calibration")[0].tolist())


def test_the_identity_follows_the_bytes_of_named_images(model, tmp_path):
    file, picture = write(tmp_path, SHAPES["llava"]), tmp_path / "pictures" / "3.png"

    def pin():
        return dataset_identity(api.Options(calibration=[file], **SIZE), model)["calibration"][0]

    first = pin()
    picture.write_bytes(png(3))
    (tmp_path / "pictures" / "unnamed.png").write_bytes(png(0))
    assert pin() == first
    picture.write_bytes(png(99))
    changed = pin()
    picture.unlink()
    assert len({one["images"] for one in (first, changed, pin())}) == 3


def test_a_shared_system_prompt_is_context_beside_images_too(model, tmp_path):
    file = write(tmp_path, lambda i: SHAPES["pair"](i) | {"system": "QZ" * 40})
    outcome, dataset = build(model, file, length=192)
    assert outcome.findings == [] and outcome.facts["images"]["held_out"]
    for row in load_tokens(dataset, "held_out"):
        labels = mask_unscored(row, row, load_unscored(dataset))
        whole, scored = (Tokenizer(model).decode(ids.tolist()) for ids in (row, row[labels >= 0]))
        assert "QZ" * 8 in whole and "QZ" * 30 not in whole and "QZ" * 8 not in scored


def distance_from_whole(folder, tokens, images, inputs):
    streamed = StreamedModel(folder, "cpu", images=images)
    whole = type(streamed.skeleton).from_pretrained(folder, experts_implementation="eager")
    with torch.no_grad():
        expected = whole(input_ids=tokens, **inputs).logits.float().log_softmax(-1)
        return compare(expected, streamed.log_probabilities(run_model(streamed, tokens)), tokens).kl


def test_layers_see_what_the_whole_model_does(model, usual):
    tokens, images = load_tokens(usual[1], "held_out")[:1], load_images(model, usual[1])
    inputs = images.inputs(tokens[0], torch.device("cpu"), torch.bfloat16)
    assert distance_from_whole(model, tokens, images, inputs) < 1e-3
    assert distance_from_whole(model, tokens, None, inputs) > 1e-2


def test_images_can_be_sent_to_another_rank(model, usual):
    tokens, images = load_tokens(usual[1], "held_out")[0], load_images(model, usual[1])
    here, there = (
        one.inputs(tokens, torch.device("cpu"), torch.float32)["pixel_values"]
        for one in (images, pickle.loads(pickle.dumps(images)))
    )
    assert here.equal(there)


class OneImage(SimpleNamespace):
    def __contains__(self, tokens):
        return True


def test_a_towers_deeper_features_are_added_between_layers(tmp_path):
    config = shrink_config(real_config("qwen3_vl"))
    config.vision_config.deepstack_visual_indexes, config.image_token_id = [0], 5
    random_model(config).float().save_pretrained(tmp_path)
    tokens = torch.tensor([[9, 5, 5, 5, 5, *range(20, 40)]])
    inputs = {
        "pixel_values": torch.randn(16, 1536, generator=torch.Generator().manual_seed(0)),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
        "mm_token_type_ids": (tokens == 5).int(),
    }
    images = OneImage(inputs=lambda *_: inputs)
    assert distance_from_whole(tmp_path, tokens, images, inputs) < 1e-6
    assert list(StreamedModel(tmp_path, "cpu", images=images).embed(tokens).batches[0].added) == [0]


def test_it_publishes_with_its_tower_untouched_and_is_asked_about_an_image(model, tmp_path):
    options = api.Options(calibration=[write(tmp_path, SHAPES["path"])], bits=6, **SIZE)
    result = api.quantize(model, "nvfp4", options, store=tmp_path / "store")
    assert result.status == "published", result.findings
    folder = Path(result.checkpoints[COMPRESSED_TENSORS])
    assert "images, whose own tokens are not scored" in (folder / "README.md").read_text()
    (manifest,) = (tmp_path / "store").glob("artifacts/load_test/*/manifest.json")
    assert "Describe this image" in json.dumps(json.loads(manifest.read_text()))
