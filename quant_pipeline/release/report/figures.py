"""Format a run's figures as text, shared by the model card, the report and `compare`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rich.filesize import decimal

from quant_pipeline.checkpoint.adapter import RELEASED
from quant_pipeline.formats import FORMATS
from quant_pipeline.formats.scheme import INT4_AWQ
from quant_pipeline.hub.names import ALIAS, short_name
from quant_pipeline.schema.facts import AnswerFacts, EngineFacts, Facts, TaskScore, cap_hides_growth
from quant_pipeline.schema.request import Request

VERDICTS = {
    "ran": "The engine generated text, and agreed with the reference on the same tokens.",
    "emulated": "The engine's own server, loader and model code ran on a CPU, and agreed with the "
    "reference. Its GPU kernels did not run, and its speed was not measured.",
    "loaded": "The engine's own loader read the files on a CPU, and found no fault. The engine "
    "generated no text.",
    "contract": "The files meet the engine's known rules, but the engine itself did not run.",
    "failed": "The engine was started, and failed a check.",
}


@dataclass(frozen=True)
class Measure:
    label: str
    show: Callable[[Any], str]


MEASURES = {
    "bytes": Measure("Size", lambda size: decimal(int(size))),
    "source_bytes": Measure("Original's size", lambda size: decimal(int(size))),
    "bits": Measure("Bits per weight", "{:.2f}".format),
    "active_bits": Measure("Bits per weight that a token reads", "{:.2f}".format),
    "kl": Measure("KL, mean", "{:.4f}".format),
    "kl_p99": Measure("KL, p99", "{:.3f}".format),
    "nearest_kl": Measure("KL of RTN", "{:.4f}".format),
    "perplexity": Measure("Perplexity", "{:,.2f}".format),
    "original_perplexity": Measure("Original's perplexity", "{:,.2f}".format),
    "top1_agreement": Measure("Top-1 agreement", "{:.1%}".format),
    "routing_changed": Measure("Router's choices changed", "{:.1%}".format),
    "draft_agreement": Measure("MTP draft agreement", "{:.1%}".format),
    "original_draft_agreement": Measure("Original's MTP draft agreement", "{:.1%}".format),
    "draft_kl": Measure("KL of the MTP draft", "{:.4f}".format),
}


def headline_numbers(facts: Facts) -> dict[str, float]:
    """Return the values of those MEASURES that the run got far enough to measure."""
    test = facts.get("load_test", {})
    known: dict[str, Any] = {**facts.get("export", {}), **test, **(test.get("quality") or {})}
    return {name: known[name] for name in MEASURES if known.get(name) is not None}


def headline_texts(facts: Facts) -> dict[str, str]:
    return {
        name: MEASURES[name].show(value) if math.isfinite(value) else str(value)
        for name, value in headline_numbers(facts).items()
    }


def task_rows(tasks: Mapping[str, TaskScore]) -> list[dict[str, str]]:
    return [
        {
            "Task": name,
            "Metric": task["metric"],
            "Items": f"{task['items']:,}",
            "Original": f"{task['original']:.4f}",
            "Quantized": f"{task['quantized']:.4f}",
            "Recovery": recovery_text(task),
            "Answers changed": f"{task['flipped']:.1%}",
        }
        for name, task in tasks.items()
    ]


def recovery_text(task: TaskScore) -> str:
    if task["recovery"] is None or task["interval"] is None:
        return "none"
    return "{:.1%} ({:.1%} to {:.1%})".format(task["recovery"], *task["interval"])


def answers_text(answers: AnswerFacts | None) -> str:
    if not answers:
        return ""
    original, quant = answers["original"], answers["quantized"]
    change = "{:+.1%} ({:+.1%} to {:+.1%})".format(answers["increase"], *answers["interval"])
    return (
        f"On {answers['prompts']} prompts, answers take {quant['tokens']:.0f} tokens against the "
        f"original's {original['tokens']:.0f}: {change}. {quant['capped']:.0%} reach the cap of "
        f"{answers['most_tokens']}, against {original['capped']:.0%}, and {quant['looping']:.0%} "
        f"loop, against {original['looping']:.0%}."
        + " That cap hides any growth."
        * cap_hides_growth(answers)
    )


def task_texts(facts: Facts) -> dict[str, Any]:
    """Return the template values for tasks, answers and adapters."""
    tasks = facts.get("tasks", {})
    return {
        "task_rows": task_rows(tasks.get("tasks", {})),
        "answers": answers_text(tasks.get("answers")),
        "task_engine": tasks.get("engine"),
        "task_settings": settings_text([*tasks.get("tasks", {}).values()]),
        "adapters": adapter_texts(facts),
    }


def settings_text(tasks: list[TaskScore]) -> str:
    """Say how the tasks were prompted and sampled. Older scores don't record that."""
    if not tasks or "chat_template" not in tasks[0]:
        return ""
    text = "Prompts are plain text."
    if tasks[0]["chat_template"]:
        text = "Prompts use the chat template, and reasoning is not scored."
    if sampled := next((task for task in tasks if task["sampling"]), None):
        settings = ((name, sampled["sampling"][name]) for name in ("temperature", "top_p", "top_k"))
        shown = ", ".join(f"{name} {value}" for name, value in settings if value)
        times = f" {sampled['repeats']} times" if sampled["repeats"] > 1 else ""
        text += f" Each generated answer is sampled{times}, with {shown}."
    return text


def adapter_texts(facts: Facts) -> list[str]:
    return [
        f"{adapter['name']}: with it on both models, the mean KL is {adapter['kl']:.4f}. It moves "
        f"the original by {adapter['effect']:.4f}."
        + f" Its converted files are in {RELEASED}/{adapter['name']}."
        * adapter["converted"]
        for adapter in facts.get("load_test", {}).get("adapters", ())
    ]


def engines_of(facts: Facts) -> dict[str, EngineFacts]:
    return facts.get("load_test", {}).get("engines", {})


def evidence_text(engine: Mapping[str, Any]) -> str:
    """Describe a verdict's evidence. The text is empty for older verdicts, which have none."""
    if not (evidence := engine.get("evidence")):
        return ""
    if not evidence["device"]:
        return f"Evidence: the rules of version {evidence['release']}. No device or kernel ran."
    return "Evidence: version {release}. Device: {device}. Kernels: {kernels}.".format(**evidence)


def how_measured(request: Request, facts: Facts) -> str:
    """Describe the data and the method behind the quality figures."""
    dataset, test = facts.get("dataset", {}), facts.get("load_test", {})
    count = dataset.get("sequences", {}).get("held_out")
    text = "the evaluation data" if request.evaluation else "data held out from calibration"
    amount = f"{count} sequences of {request.length} tokens of " if count else ""
    if test.get("quality_from") == "transformers":
        by = "on the compressed-tensors export, loaded by transformers"
    else:
        by = "by simulating the exported codes a layer at a time"
    original, notes = "the original", ""
    if method := facts["recipe"].get("released_as") if "recipe" in facts else None:
        original = f"the source as released (its {method} weights, without activation quantization)"
    if images := dataset.get("images", {}).get("held_out"):
        notes = f" The data has {images} images, whose own tokens are not scored."
    if shared := dataset.get("prefix_tokens", {}).get("held_out"):
        notes += f" {shared:,} tokens are a prefix that documents share, and are not scored."
    if kept := facts.get("calibration", {}).get("kept_as_released"):
        notes += f" {kept:,} linear layers keep the source's own codes."
    return f"Measured against {original} on {amount}{text}, {by}. KL is in nats per token.{notes}"


def recipe_texts(request: Request, facts: Facts) -> dict[str, str]:
    """Return the rows of the recipe table. Data sources are named without their parent folders."""
    spec = facts["recipe"]["recipe"] if "recipe" in facts else {}
    shares = facts.get("search", {}).get("formats", {})
    rows = facts["recipe"]["layers"] if "recipe" in facts else []
    reasons = {row["left"] or row.get("as_released") for row in rows}
    sources = ", ".join(dict.fromkeys(map(_source_name, request.calibration)))
    calibration = f"{request.samples} x {request.length} tokens of {sources}"
    formats = {request.format, *spec.get("pinned", {}).values()}
    texts = {
        "Format": request.format,
        "Method": request.method,
        "Smoothing": "folded, so the original's adapters don't apply" if request.fold else "none",
        "Group size": any(FORMATS[name].weights == INT4_AWQ for name in formats)
        and spec.get("int4_group"),
        "Budget": request.bits and f"{request.bits:g} bits per weight",
        "Active budget": request.active_bits and f"{request.active_bits:g} bits per weight read",
        "Quality limit": request.max_kl and f"KL {request.max_kl:g}",
        "Share of weights": len(shares) > 1
        and ", ".join(f"{name} {share:.0%}" for name, share in shares.items()),
        "Linear layers quantized": len(spec.get("linears", ())),
        "Excluded": ", ".join(glob for glob in request.exclude if f"--exclude {glob}" in reasons),
        "Pinned layers": ", ".join(request.layer),
        "Rotation": request.rotate and f"Hadamard blocks of {request.rotate}",
        "KV cache": request.kv_cache,
        "Tensor-parallel size": request.tp > 1 and request.tp,
        "Expert parallelism": request.ep and request.tp > 1 and "on",
        "Context length": request.context,
        "Target GPU": request.gpu,
        "Calibration": "none" if spec.get("data_free") else calibration,
        "Evaluation data": request.evaluation and _source_name(request.evaluation),
        "Digest of the tokens": facts.get("dataset", {}).get("digest", "")[:16],
    }
    return {label: str(text) for label, text in texts.items() if text}


def _source_name(text: str) -> str:
    if ALIAS.fullmatch(text):
        return "private data"
    return "the model's own text" if text == "self" else short_name(text)
