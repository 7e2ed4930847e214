import os

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from quant_pipeline.release.report.card import write_card
from quant_pipeline.schema.findings import Finding

SOURCE_CARD = "---\nlicense: apache-2.0\nlanguage: [en, no]\ntags: [onnx]\n---\n# The original\n"


@pytest.fixture
def card(tmp_path, request_, facts):
    def card(layout="compressed-tensors", source=SOURCE_CARD, findings=(), **changes):
        (folder := tmp_path / layout).mkdir(exist_ok=True)
        (tmp_path / "original.md").write_text(source)
        (folder / "README.md").unlink(missing_ok=True)
        os.link(tmp_path / "original.md", folder / "README.md")
        write_card(folder, request_.model_copy(update=changes), facts, findings)
        return (folder / "README.md").read_text()

    return card


def test_the_hub_reads_its_source_and_licence(card, tmp_path):
    metadata = ModelCard(card()).data
    assert (metadata.base_model, metadata.license) == ("org/model", "apache-2.0")
    assert metadata.language == ["en", "no"]
    assert (tmp_path / "original.md").read_text() == SOURCE_CARD


@pytest.mark.parametrize(
    "options, said",
    [
        ({}, "is a drop-in"),
        ({"fold": True}, "Don't serve the original's LoRA adapters"),
        ({"rotate": 32}, "before the rotation"),
        ({"rotate": 32, "fold": True}, "Don't serve the original's LoRA adapters"),
    ],
)
def test_it_says_whether_the_originals_adapters_work(card, options, said):
    text = card(**options)
    assert said in text and ("drop-in" in text) == (not options)


def test_it_repeats_the_runs_warnings(card):
    warning = Finding("scales-consumed", "warning", "cache", "The engine ignores its scales")
    text = card(findings=[warning, Finding("trial", "info", "model", "Only a note")])
    assert "The engine ignores its scales" in text and "Only a note" not in text


def test_it_states_the_recipe_quality_and_verdicts(card):
    text = card()
    for expected in (
        "a" * 40,
        "| KL, mean | 0.1234 |",
        "| Budget | 5.5 bits per weight |",
        "16 x 512 tokens of texts.jsonl",
        "transformers 5.1.0: ran",
        "trtllm (modelopt): contract",
        "```sh\ntransformers serve CHECKPOINT\n```",
        "- float32\n",
    ):
        assert expected in text
    for absent in ("/home/someone", "from_pretrained", "Unverified"):
        assert absent not in text


def test_a_contract_is_not_passed_off_as_a_run(card):
    text = card("modelopt")
    assert "the engine itself did not run" in text
    assert "**Unverified on trtllm.**" in text


def test_an_engine_that_computes_otherwise_is_named(card, facts):
    served = {"weight_only": True, "activations": "fp8", "quality": {"kl": 0.0567}}
    facts["load_test"]["engines"]["trtllm"] |= served
    text = card("modelopt")
    assert "weight-only kernels" in text
    assert "activations to fp8. Simulated that way, the mean KL is 0.0567" in text


def test_a_rotation_is_warned_of(card):
    assert "a bare `from_pretrained` ignores this checkpoint's rotation" in card(rotate=32)


@pytest.mark.parametrize("source", ["# No metadata", "---\nlicense: [\n---\n", "---\n- a\n---\n"])
def test_no_licence_is_made_up(card, source):
    assert "names no licence" in card(source=source)


def test_names_stay_text(card, facts):
    name = "<script>![x](y) `a` _b_ | c"
    layers = [{"left": f"--exclude {glob}"} for glob in ("*.mlp.*", name)]
    facts["recipe"] = {"recipe": {}, "layers": layers}
    text = card(model=f"/models/{name}", exclude=["*.mlp.*", name])
    html = MarkdownIt().enable("table").render(ModelCard(text).text)
    assert "<td>*.mlp.*, &lt;script&gt;![x](y) `a` _b_ | c</td>" in html
    assert "<script" not in html
    assert "<img" not in html
    assert ModelCard(text).data.base_model is None


def test_only_exclusions_that_matched_are_listed(card, facts):
    layers = [{"left": "--exclude down_proj"}, {"left": None}]
    facts["recipe"] = {"recipe": {"linears": ["up_proj"]}, "layers": layers}
    assert "| Excluded | down_proj |" in card(exclude=["layers.-1", "down_proj"])
