"""Test that an export loads, generates and agrees with the calibrated model in transformers."""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from quant_pipeline.checkpoint.encoded import prequantized_method
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.data.templates import as_template_reads
from quant_pipeline.loadtest.checks import (
    check_agreement,
    check_answers,
    check_loading,
    check_original,
    check_weights,
)
from quant_pipeline.loadtest.inputs import EngineTestSetup
from quant_pipeline.loadtest.scoring import Scores, original_distance, weights_distance
from quant_pipeline.loadtest.tool_calls import ToolProbe, judge_calls
from quant_pipeline.models.mtp import mtp_tensors
from quant_pipeline.runtime.images import QUESTION
from quant_pipeline.runtime.layer import HiddenStates
from quant_pipeline.runtime.reference import Reference
from quant_pipeline.schema import rules
from quant_pipeline.schema.facts import EngineFacts
from quant_pipeline.schema.findings import Finding, Outcome
from quant_pipeline.serving.embedded.capacity import embedded_engine_holds
from quant_pipeline.serving.embedded.fresh_process import FreshProcess, fresh_process
from quant_pipeline.serving.launcher import own_evidence
from quant_pipeline.serving.logs import EngineFailure, explain_failure, read_log

ENGINE = "transformers"
DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
PROMPTS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "What is 17 plus 26?",
)
IMAGE_PROMPT = f"{QUESTION} (with the first held-out image)"
# Answers are short on a CPU, where compressed-tensors takes most of a second for each token.
ANSWER_TOKENS = {"cpu": 24, "cuda": 64}
REHEARSAL_ANSWER_TOKENS = 4
# Output to ignore: progress bars, and the table that repeats the missing and unexpected weights.
NOT_WARNINGS = r"(?m)^.*(it/s|s/it)\]\s*$|^.*LOAD REPORT(?s:.*)"


@dataclass(frozen=True)
class Loading:
    """What transformers reported while loading one folder."""

    model_class: str
    dtype: str
    missing: list[str]
    unexpected: list[str]
    warnings: list[str]


def try_embedded(
    setup: EngineTestSetup,
    checkpoint: Path,
    reference: Reference,
    unrounded: HiddenStates,
    score: Callable[[Callable[[Tensor], Tensor]], Scores],
) -> tuple[Outcome, Scores | None]:
    """Run the engine test on the embedded engine, and return its outcome and scores.

    `score` is called with the engine's logits function. The scores are None if the engine failed
    before that.
    """
    facts: EngineFacts = {
        "version": transformers.__version__,
        "evidence": own_evidence(transformers.__version__, setup.device),
    }
    checks = {}
    scores, tools = None, ToolProbe.of(setup)
    try:
        # Load the original first. Warnings that it gets too, such as about unused vision weights,
        # are not the export's fault.
        with fresh_process(setup.out / "transformers-original.log") as process:
            # Dequantize a pre-quantized source ourselves: transformers can't read some, and
            # quantizes the activations of others.
            loader = None if prequantized_method(setup.source) else _loader(setup)
            baseline = _load(process, setup, setup.source, loader)
            originals = _answers(process, setup)
            expected_calls = tools.ask_embedded(process, setup.source) if tools else []
            # Every other figure is relative to our own reading of the source, so verify that
            # reading.
            facts["original_distance"] = original_distance(reference, process.logits)
            checks["agrees_with_reference"] = check_original(ENGINE, facts["original_distance"])
        with fresh_process(setup.out / "transformers.log") as process:
            loading = _load(process, setup, checkpoint, _loader(setup))
            checks["loads_every_tensor"] = check_loading(
                loading.missing,
                [name for name in loading.unexpected if name not in baseline.unexpected],
                [line for line in loading.warnings if line not in baseline.warnings],
            )
            answers = _answers(process, setup)
            calls = tools.ask_embedded(process, checkpoint) if any(expected_calls) and tools else []
            scores = score(process.logits)
            process.call("stop_rounding")
            distance = weights_distance(setup.model, unrounded, process.logits)
            checks["loads_every_tensor"] += _try_declared_class(process, setup, checkpoint, loading)
            others = _other_dtypes(setup, loading.dtype)
            failing = _failing_dtypes(process, setup, checkpoint, others)
    except EngineFailure as failure:
        checks["generates_with_default_options"] = [explain_failure(ENGINE, failure)]
        return Outcome(facts, checks), scores
    assert scores.agreement is not None
    checks["generates_with_default_options"] = [
        rules.FIRST_FORWARD.info(
            dtype, f"transformers runs this checkpoint as {loading.dtype}, but not as {dtype}."
        )
        for dtype in failing
    ]
    checks["agrees_with_reference"] += [
        *check_agreement(ENGINE, scores.agreement),
        *check_weights(ENGINE, distance),
        *check_answers(ENGINE, answers, originals),
    ]
    decode = setup.tokenizer.decode
    facts |= {
        "dtype": loading.dtype,
        "tried_dtypes": [loading.dtype, *others],
        "failing_dtypes": failing,
        "agreement": asdict(scores.agreement),
        "weights_distance": distance,
        "samples": [
            {"prompt": prompt, "original": decode(original), "quantized": decode(answer)}
            for prompt, original, answer in zip(
                (*PROMPTS, IMAGE_PROMPT), originals, answers, strict=False
            )
        ],
    }
    judged = judge_calls(ENGINE, expected_calls, calls) if tools else Outcome()
    return Outcome({**facts, **judged.facts}, checks | judged.checks), scores


def _answers(process: FreshProcess, setup: EngineTestSetup) -> list[list[int]]:
    prompts = [encode_prompt(setup.tokenizer, prompt) for prompt in PROMPTS]
    length = REHEARSAL_ANSWER_TOKENS if setup.rehearsal else ANSWER_TOKENS[setup.device_kind]
    answers = process.call("generate", prompts=prompts, length=length)
    if setup.illustrated is not None:
        answers.append(process.call("describe", tokens=setup.illustrated.tolist(), length=length))
    return answers


def encode_prompt(tokenizer: Any, prompt: str, thinking: bool = False) -> list[int]:
    """Tokenize a prompt as a user's turn. With `thinking`, the template may enable reasoning."""
    if not tokenizer.chat_template:
        return tokenizer.encode(prompt)
    turn = as_template_reads(tokenizer, [{"role": "user", "content": prompt}])
    options = {} if thinking else {"enable_thinking": False}
    chat = tokenizer.apply_chat_template(
        turn, add_generation_prompt=True, tokenize=False, **options
    )
    return tokenizer.encode(chat, add_special_tokens=False)


def _loader(setup: EngineTestSetup) -> str:
    return usual_loader(setup.model.skeleton, with_images=bool(setup.model.images))


def usual_loader(skeleton: Any, with_images: bool) -> str:
    """Return the name of the transformers class that a user would load this model with."""
    config, declared = skeleton.config, type(skeleton).__name__
    has_auto_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_remote = not hasattr(transformers, declared)
    return "AutoModelForCausalLM" if (has_auto_class and not with_images) or is_remote else declared


def _load(
    process: FreshProcess, setup: EngineTestSetup, folder: Path, loader: str | None, **options: Any
) -> Loading:
    if setup.request.trust_remote_code:
        options["trust_remote_code"] = True
    if setup.model.images:
        options["dataset"] = str(setup.model.images.dataset.absolute())
    before = len(read_log(process.log))
    report = process.call(
        "load", loader=loader, folder=str(folder.absolute()), device=setup.device, **options
    )
    output = re.sub(NOT_WARNINGS, "", read_log(process.log)[before:])
    lines = output.replace(str(folder.absolute()), "CHECKPOINT").splitlines()
    # The engine computes a rotation's matrix itself and ignores the stored one. The agreement check
    # shows that they are the same.
    if setup.request.rotate:
        report["unexpected"] = [n for n in report["unexpected"] if not n.endswith("_input.weight")]
    # It never loads MTP layers, which have a check of their own.
    in_mtp = set(mtp_tensors(report["unexpected"], read_config(folder)))
    report["unexpected"] = [name for name in report["unexpected"] if name not in in_mtp]
    return Loading(**report, warnings=[line.strip()[:500] for line in lines if line.strip()])


def _try_declared_class(
    process: FreshProcess, setup: EngineTestSetup, checkpoint: Path, loading: Loading
) -> list[Finding]:
    """Also load the config's own class, if the usual loader chose another one.

    AutoModelForCausalLM loads only a multimodal model's decoder, whereas servers load all of it.
    """
    declared = type(setup.model.skeleton).__name__
    if declared == loading.model_class:
        return []
    whole = _load(process, setup, checkpoint, declared)
    process.logits(setup.held_out[0, :8])
    unexpected = [name for name in whole.unexpected if name not in setup.model.headers]
    return check_loading(whole.missing, unexpected, [])


def _other_dtypes(setup: EngineTestSetup, default: str) -> list[str]:
    """Return the other dtypes in which the model fits.

    Running out of memory would prove nothing.
    """
    parameters = setup.model.source_bytes // setup.model.inventory.dtype.itemsize
    return [
        dtype
        for dtype, size in DTYPE_BYTES.items()
        if dtype != default
        and not setup.rehearsal
        and embedded_engine_holds(parameters * size, setup.device)
    ]


def _failing_dtypes(
    process: FreshProcess, setup: EngineTestSetup, checkpoint: Path, dtypes: list[str]
) -> dict[str, str]:
    failing = {}
    for dtype in dtypes:
        try:
            _load(process, setup, checkpoint, _loader(setup), dtype=dtype)
            if not process.logits(setup.held_out[0, :8]).isfinite().all():
                failing[dtype] = "The logits are not finite."
        except EngineFailure as failure:
            failing[dtype] = failure.what
    return failing
