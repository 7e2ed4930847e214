import re
from pathlib import Path

import pytest

from quant_pipeline.cli.options import Invocation
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.hub.fetch import ModelRef
from quant_pipeline.watch.readiness import missing_here
from quant_pipeline.watch.recipes import freeze_request, moves_pointer, with_watched_options
from quant_pipeline.watch.watchlist import load_watchlist, read_watchlist

CLEAN = """\
defaults:
  formats: [fp8, int4_awq]
  engines: [vllm]
  calibration: ./café.jsonl
  trust_remote_code: true
models:
  - org/plain
  - model: Qwen/Qwen3*
    max_parameters: 1.5B
  - model: org/mixed@v2
    formats: [nvfp4]
    bits: 5.5
    accept_contract: true
  - model: org/mixed@v2
    calibration:
"""


def test_entries_override_defaults(watch, tmp_path):
    watch(CLEAN)
    entry_for = load_watchlist().entry_for
    assert entry_for("ORG/Plain", "fp8").options == {
        "engine": ["vllm"],
        "calibration": [str(tmp_path / "café.jsonl")],
        "trust_remote_code": True,
    }
    mixed, uniform = entry_for("org/mixed", "nvfp4"), entry_for("org/mixed", "fp8")
    assert (mixed.revision, mixed.options["bits"], mixed.rules.accept_contract) == ("v2", 5.5, True)
    assert uniform.options.keys() == {"engine", "trust_remote_code"}
    assert entry_for("Qwen/Qwen2-7B", "fp8") is None


@pytest.mark.parametrize(
    "pins",
    [
        "layers: [Attention=FP8, 'first:1=none']",
        "layer: {attention: fp8, 'first:1': none}",
        "layers:\n      - attention: fp8\n      - first:1=none",
    ],
)
def test_pins_are_a_setting_and_all_is_five_formats(watch, pins):
    watch(f"models:\n  - model: org/a\n    formats: all\n    bits: 6\n    {pins}\n")
    entry = load_watchlist().entry_for("org/a", "fp8")
    assert entry.options["layer"] == ["attention=fp8", "first:1=none"]
    assert entry.formats == ("fp8", "nvfp4", "int4_awq", "mxfp4", "mxfp8")


def test_a_pattern_never_inherits_trust(watch):
    watch(CLEAN)
    found = load_watchlist().entry_for("Qwen/Qwen3-0.6B", "fp8")
    assert (found.rules.max_parameters, found.options.get("trust_remote_code")) == (1.5e9, None)


SAVED_AS = {
    "mark": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "blank lines": "---\n\n" + CLEAN.replace("\n", " \t\n\n"),
    "pasted": f"```yaml\n{CLEAN}```\n",
    "no-break spaces": CLEAN.replace(" ", "\u00a0"),
    "curly quotes": CLEAN.replace("org/plain", "\u201corg/plain\u201d"),
    "letter case": CLEAN.replace("formats", "Format").replace("int4_awq", "INT4-AWQ"),
    "hyphens": CLEAN.replace("max_parameters: 1.5B", "max-parameters:\t1500 m"),
    "commas": CLEAN.replace("[fp8, int4_awq]", "fp8, int4_awq").replace("true", "Yes"),
    "addresses": re.sub("(org/plain|Qwen/)", r"https://huggingface.co/\1", CLEAN),
    "anchors": CLEAN.replace("model: org/mixed@v2", "<<: &mixed {model: org/mixed@v2}", 1).replace(
        "- model: org/mixed@v2", "- <<: *mixed"
    ),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_as_people_save_it(watch, way):
    watch(CLEAN)
    expected = load_watchlist()
    watch(SAVED_AS[way])
    assert load_watchlist() == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("int4_awq]", "int3]", "line 2: .*int3"),
        ("[vllm]", "[vlm]", "line 3: .*vlm"),
        ("  bits: 5.5", "  bitz: 5.5", "line 12: .*Did you mean bits"),
        ("5.5", "5,5", "line 12: bits can't be '5,5'"),
        ("5.5", "3", "line 12: "),
        ("1.5B", "1,500M", "line 9: max_parameters"),
        ("1.5B", "1e999", "line 9: max_parameters"),
        ("[vllm]", "[[vllm]]", "line 3: one value belongs here"),
        ("[vllm]", "[]", "line 3: engine can't be"),
        ("    calibration:\n", "    bits: 9\n    max_kl: 1\n", "line 14: .*only one can be"),
        ("    bits", "\tbits", "line 12: .*spaces, not tabs"),
        ("    accept_contract: true", "    Bits: 6", "line 13: bits is given twice"),
        ("    calibration:\n", "    formats: nvfp4\n", "line 14: .*on line 10 already"),
        ("    calibration:\n", "    max_kl_increase: 5%\n", "line 15: .*evaluation"),
        ("    calibration:\n", "    max_kl_increase: 5\n", "line 15: .*such as 5%"),
        ("max_parameters: 1.5B", "trust_remote_code: true", "line 9: a pattern can't trust"),
        ("Qwen/Qwen3*", "s3://bucket/*", "line 8: patterns work only on the hub"),
        ("    calibration:\n", "    command: a | b\n", "line 15: command runs without a shell"),
        ("    calibration:\n", "    command: a {chekpoint}\n", "line 15: .*be {checkpoint}"),
        ("Qwen/Qwen3*", "Qw*/Qwen3", "line 8: .*one organisation"),
        ("org/plain", "org/plain\n    org/other", "line 7: .*nor a hub id"),
        ("defaults:", "defaults", "line 1: this is not YAML"),
        ("formats: [fp8", "formats [fp8", "line 2: this is not YAML"),
        ("bits: 5.5", "bits 5.5", "line 12: this is not YAML"),
        ("model: Qwen", "model Qwen", "line 8: this is not YAML"),
        ("./café", '"./café', "line 4: this is not YAML"),
        ("org/mixed@v2", '"org/mixed@v2', "line 10: this is not YAML"),
        ("org/plain", '""', "line 7: model can't be ''"),
        ("defaults:", "%YAML 1.3\n---\ndefaults:", "is not YAML"),
        ("[vllm]", "[vllm", "line 3: this is not YAML"),
        ("bits: 5.5", "layers: {attention: }", "line 12: one value belongs here"),
        ("models:", "bits: 5\nmodels:", "line 6: .*Indent it"),
        ("  formats: [fp8, int4_awq]\n", "\n", "line 7: .*no formats"),
        pytest.param("  - org/plain", "  " + "- " * 5000, "nested", id="nesting"),
    ],
)
def test_a_mistake_is_reported_with_its_line(watch, old, new, message):
    watch(CLEAN.replace(old, new))
    with pytest.raises(Unavailable, match=message):
        load_watchlist()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_refused(watch, encoding):
    watch(CLEAN.encode(encoding))
    with pytest.raises(Unavailable, match="Save the file as UTF-8"):
        load_watchlist()


@pytest.mark.parametrize("word", ["0123", "1e5", "1.10", "no", "on", "2024-01-05"])
def test_yaml_types_do_not_change_a_value(watch, word):
    watch(
        f"models:\n- model: org/a@{word}\n  format: fp8\n  column: {word}\n"
        f"  command: [gate, {word}]\n  accept_contract: on\n  trust_remote_code: no\n"
    )
    (entry,) = load_watchlist().entries
    assert (entry.revision, entry.rules.command) == (word, ("gate", word))
    assert entry.options == {"column": word, "trust_remote_code": False}
    assert entry.rules.accept_contract is True
    # A subclass of `str` could not be written to a recipe or a run config.
    texts = [entry.model, entry.revision, entry.options["column"], *entry.rules.command]
    assert set(map(type, texts)) == {str}


def test_an_entry_overrides_what_it_merges(watch):
    watch("models:\n- &a {model: org/a, formats: fp8, tp: 2}\n- {<<: *a, format: nvfp4, tp: 4}")
    entries = load_watchlist().entries
    assert [(one.formats, one.options["tp"]) for one in entries] == [(("fp8",), 2), (("nvfp4",), 4)]


MANY_MISTAKES = """\
max_active_runs: none
defaults:
  formts: [fp8]
  samples: 0
  engines:
    - vlm
    - vllm
    - sglung
models:
  - org/a
  - model: not a model
    method: fast
    tp: 0
    tp: 1
  - model: org/b*
    calibration: s3://me:secret@bucket/text.jsonl
    evaluaton: text.jsonl
    max_kl_increase: 5%
    max_parameters: many
    trust_remote_code: true
    bits: 3
  - model: org/a
  - length: -1
"""


def test_every_mistake_is_reported_at_once_and_only_once(watch):
    watch(MANY_MISTAKES)
    with pytest.raises(Unavailable, match="has 17 mistakes") as refused:
        load_watchlist()
    lines = re.findall(r"^  line (\d+): ", refused.value.cause, re.MULTILINE)
    assert list(map(int, lines)) == [1, 3, 4, 6, 8, 11, 12, 13, 14, 16, 17, 19, 20, 21, 22, 23, 23]
    assert "line 3: there is no setting 'formts' here. Did you mean format?" in refused.value.cause
    assert "secret" not in str(refused.value)


def test_a_flood_of_mistakes_is_counted_and_cut_short(watch):
    watch("models:\n" + "".join(f"- org/m{number}\n" for number in range(150)))
    with pytest.raises(Unavailable, match="has 150 mistakes") as refused:
        load_watchlist()
    assert refused.value.cause.count("has no formats") == 100
    assert "to see the rest" in refused.value.fix


def multiplied(spell, levels, times):
    """Each entry holds the one before it many times over."""
    lines = ["models:", "- &a0 {model: org/a, format: fp8}"]
    for level in range(1, levels + 1):
        lines.append(f"- &a{level} " + spell.replace("...", ",".join([f"*a{level - 1}"] * times)))
    return "\n".join(lines)


BOMBS = {
    "wide merges": (multiplied("{<<: [...]}", 3, 1000), "line 4: with its aliases written out"),
    "deep merges": (multiplied("{<<: [...]}", 60, 2), "line 19: with its aliases written out"),
    "lists": (multiplied("[...]", 9, 9), "line 8: with its aliases written out"),
    "a loop": ("defaults: &a {<<: *a}", "an alias inside its own anchor"),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_aliases_that_multiply_are_refused(watch, bomb):
    text, message = BOMBS[bomb]
    watch(text)
    with pytest.raises(Unavailable, match=message):
        load_watchlist()


def test_a_thousand_entries_may_share_an_anchor(watch):
    entries = "".join(f"- {{<<: *all, model: org/m{number}}}\n" for number in range(1000))
    watch(f"defaults: &all {{formats: [fp8, nvfp4], engines: [vllm]}}\nmodels:\n{entries}")
    assert len(load_watchlist().entries) == 1000


def test_the_example_in_deploy_is_valid():
    assert read_watchlist(Path(__file__).parents[2] / "deploy" / "watch.yaml").patterns


def test_a_run_takes_what_it_was_not_given_from_the_list(watch):
    def options(model, format, given):
        return with_watched_options(format, given, load_watchlist().entry_for(model, format))

    watch(CLEAN)
    assert options("org/other", "fp8", {"tp": 2}) == {"tp": 2}
    assert options("org/plain", "fp8", {})["require_ran"]
    trial = options("org/mixed", "nvfp4", {"max_kl": 0.1})
    assert (trial["engine"], trial["bits"], trial["max_kl"]) == (["vllm"], None, 0.1)


def test_the_command_line_takes_the_watched_formats(watch):
    def formats(model, *typed):
        invocation = Invocation(model, typed, {}, None, None, False)
        return invocation.typed_formats or invocation.default_formats(load_watchlist())

    watch(CLEAN)
    assert formats("ORG/plain") == ["fp8", "int4_awq"]
    assert formats("org/plain", "mxfp4") == ["mxfp4"]
    assert formats("org/other") == ["nvfp4"]


def test_what_this_machine_lacks_is_named(watch, tmp_path, monkeypatch):
    watch("models: [{model: a/b, format: fp8, engine: vllm, calibration: t.csv, command: ./gate}]")
    monkeypatch.delenv("QUANT_PIPELINE_ENGINE_VLLM", raising=False)
    text, engine, program = missing_here(load_watchlist().entries[0])
    assert "t.csv" in text and "accept_contract" in engine and "./gate" in program

    monkeypatch.setenv("QUANT_PIPELINE_ENGINE_VLLM", "somewhere")
    (tmp_path / "t.csv").touch()
    (tmp_path / "gate").touch(0o755)
    assert list(missing_here(load_watchlist().entries[0])) == []

    (python := tmp_path / "emulation/bin/python3").parent.mkdir(parents=True)
    python.write_text("#!/bin/sh\necho version: 0.35.0 True")
    python.chmod(0o755)
    monkeypatch.setenv("QUANT_PIPELINE_ENGINE_VLLM", str(tmp_path / "emulation"))
    (lack,) = missing_here(load_watchlist().entries[0])
    assert "without a GPU" in lack and "accept_contract" in lack


def test_only_the_watched_recipe_or_a_promotion_moves_the_pointer(watch):
    def may(model, format="fp8", **options):
        entry = load_watchlist().entry_for(model, format)
        return moves_pointer(freeze_request(ModelRef(model, "a"), format, options, entry), entry)

    watch(CLEAN)
    assert may("org/plain", device="cpu")
    assert not may("org/plain", method="rtn")
    assert not may("org/plain", "mxfp8")
    assert may("org/plain", method="rtn", promote=True)
    assert may("org/other", method="rtn")


@pytest.mark.parametrize(
    "settings, said",
    [
        ("output: hf://me/one", "Put {format} in its name"),
        ("output: s3://bucket/one", "would be released where org/a is"),
        ("min_recovery: 99%", "no task is"),
        ("task_path: ./tasks", "no task is"),
    ],
)
def test_outputs_and_tasks_that_cannot_work(tmp_path, settings, said):
    file = tmp_path / "watch.yaml"
    file.write_text(f"defaults:\n  formats: [fp8, nvfp4]\n  {settings}\nmodels: [org/a, org/b]\n")
    with pytest.raises(Refusal) as refused:
        read_watchlist(file)
    assert said in str(refused.value)
