"""Calibration reads only text, and says so when rows hold more."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.helpers import stories, write_jsonl


def chat(text, *parts, **more):
    content = [*parts, {"type": "text", "text": text}]
    return {"messages": [{"role": "user", "content": content, **more}]}


WITH_IMAGES = {
    "transformers": lambda text: chat(text, {"type": "image"}),
    "openai": lambda text: chat(text, {"type": "image_url", "image_url": {"url": "data:,"}}),
    "responses": lambda text: chat(text, {"type": "input_image", "file_id": "7"}),
    "tool result": lambda text: chat(text, {"type": "tool_result", "content": [{"type": "image"}]}),
    "no type": lambda text: chat(text, {"image": "a.png"}),
    "ollama": lambda text: chat(text, images=["aGk="]),
    "batch": lambda text: {"body": chat(text, {"type": "image"})},
    "in a cell": lambda text: {"messages": json.dumps(chat(text, {"type": "image"})["messages"])},
    "llava": lambda text: {"image": "a.png", "conversations": [{"from": "human", "value": text}]},
    "pair": lambda text: {"Images": ["a.png"], "question": text, "answer": "Yes"},
    "caption": lambda text: {"image": {"path": "a.png"}, "text": text},
}


@pytest.mark.parametrize("shape", WITH_IMAGES)
def test_images_are_left_out_with_a_warning(build, tmp_path, shape):
    rows = [{}, *map(WITH_IMAGES[shape], stories(8))]
    outcome, _ = build(write_jsonl(tmp_path / "a.jsonl", rows))
    (finding,) = outcome.checks["enough_real_tokens"]
    assert (finding.severity, finding.subject) == ("warning", "a.jsonl")
    assert "images in 8 of the 9 rows read, starting at a.jsonl, line 2" in finding.message


def test_audio_and_video_are_named_and_the_text_is_kept(build, tmp_path):
    media = [{"type": "input_audio"}, {"type": "video"}]
    outcome, parts = build(write_jsonl(tmp_path / "a.jsonl", [chat(t, *media) for t in stories(8)]))
    assert "audio and video in 8 of" in outcome.findings[0].message
    assert parts == build(write_jsonl(tmp_path / "b.jsonl", map(chat, stories(8))))[1]


def test_empty_columns_and_talk_of_images_are_no_images(build, tmp_path):
    tools = [{"name": "draw", "parameters": {"image": {"type": "image"}}}]
    rows = [
        chat(text, {"type": "text", "text": "An image", "image": None})
        | {"images": [], "tools": tools}
        for text in stories(8)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    (finding,) = build(tmp_path / "a.parquet")[0].findings
    assert finding.message.endswith("left them out: `tools` (8).")
