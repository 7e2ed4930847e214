"""Compare the checkpoint's scores and answers with the original's, against the request's limits."""

from collections.abc import Iterator
from statistics import fmean

from quant_pipeline.schema import rules
from quant_pipeline.schema.facts import AnswerFacts, TaskFacts, TaskScore, cap_hides_growth
from quant_pipeline.schema.findings import Finding, Outcome
from quant_pipeline.schema.request import Options
from quant_pipeline.tasks.job import Answer, Item, Listed, Scored
from quant_pipeline.tasks.paired import Ratio

MORE_ACCURATE = "Spend more bits with --bits or --layer, or use --method max."
UNFINISHED_WARNING = 0.05


def judge(
    options: Options,
    engine: str,
    listed: dict[str, Listed],
    original: Scored,
    quantized: Scored,
    cap: int,
) -> Outcome:
    facts: TaskFacts = {"engine": engine, "tasks": {}}
    recovery: list[Finding] = []
    length: list[Finding] = []
    for name, task in listed.items():
        pair = original["tasks"][name], quantized["tasks"][name]
        x_ref, x_quant = ([item["score"] for item in items] for items in pair)
        ratio = Ratio.of(x_ref, x_quant, identical=pair[0] == pair[1])
        metric = original.get("metrics", {}).get(name, task["metric"])
        score = facts["tasks"][name] = _task_score(metric, *pair, ratio)
        if settings := task.get("settings"):
            score["chat_template"] = settings["chat"]
            score["sampling"] = settings["sampling"] if task["generates"] else {}
            score["repeats"] = (options.task_repeats or 1) if task["generates"] else 1
        recovery += _check_context(name, task, *pair)
        if options.min_recovery is not None:
            recovery += _check_recovery(name, ratio, options.min_recovery, options.task_limit)
    if quantized["answers"]:
        answers = original["answers"], quantized["answers"]
        # Count an empty answer as one token, its stop token.
        x_ref, x_quant = ([max(1.0, answer["tokens"]) for answer in group] for group in answers)
        ratio = Ratio.of(x_ref, x_quant, identical=answers[0] == answers[1])
        assert ratio
        facts["answers"] = _answer_facts(*answers, ratio, cap)
        if options.max_length_increase is not None:
            length += _check_length(facts["answers"], ratio, options.max_length_increase)
    return Outcome(facts, {"tasks_recover": recovery, "answers_keep_their_length": length})


def _task_score(
    metric: str, original: list[Item], quantized: list[Item], ratio: Ratio | None
) -> TaskScore:
    return {
        "metric": metric,
        "items": len(quantized),
        "original": fmean(item["score"] for item in original),
        "quantized": fmean(item["score"] for item in quantized),
        "recovery": ratio.value if ratio else None,
        "interval": ratio.interval if ratio else None,
        "flipped": fmean(
            a["answer"] != b["answer"] for a, b in zip(original, quantized, strict=True)
        ),
    }


def _answer_facts(
    original: list[Answer], quantized: list[Answer], ratio: Ratio, cap: int
) -> AnswerFacts:
    def means(answers: list[Answer]) -> dict[str, float]:
        return {key: fmean(answer[key] for answer in answers) for key in Answer.__annotations__}  # type: ignore[literal-required]

    return {
        "prompts": len(quantized),
        "most_tokens": cap,
        "original": means(original),
        "quantized": means(quantized),
        "increase": ratio.value - 1,
        "interval": [end - 1 for end in ratio.interval],
    }


def _check_context(
    name: str, task: Listed, original: list[Item], quantized: list[Item]
) -> Iterator[Finding]:
    if too_long := task.get("too_long"):
        message = (
            f"{len(too_long):,} of {len(too_long) + len(original):,} items were left out, because "
            f"their prompts don't fit in the context of {task['settings']['context']:,} tokens."
        )
        yield rules.TASK_CONTEXT.warning(name, message)
    before, after = (
        fmean(item.get("unfinished", 0) for item in items) for items in (original, quantized)
    )
    if max(before, after) > UNFINISHED_WARNING:
        message = (
            f"{before:.0%} of the original's replies and {after:.0%} of the checkpoint's ended "
            "while still reasoning, and were scored as empty answers."
        )
        yield rules.TASK_CONTEXT.warning(name, message)


def _check_recovery(
    name: str, ratio: Ratio | None, minimum: float, task_limit: int | None
) -> Iterator[Finding]:
    if ratio is None:
        message = "The original scores 0 on these items, so there is nothing to recover."
        yield rules.TOO_FEW_ITEMS.unchecked(name, message, "Score more items, or an easier task.")
        return
    low, high = ratio.interval
    summary = (
        f"It recovers {ratio.value:.1%} of the original's score ({low:.1%} to {high:.1%}), and the "
        f"limit is {100 * minimum:g}%."
    )
    if (decision := ratio.at_least(minimum)) == "missed":
        yield rules.TASK_RECOVERY.error(name, summary, MORE_ACCURATE)
    elif decision == "undecided":
        more = "Raise or drop --task-limit" if task_limit else "Choose a larger task"
        fix = f"{more}, or lower --min-recovery."
        yield rules.TOO_FEW_ITEMS.unchecked(
            name, f"{summary} {_too_few(ratio, minimum, 'items')}", fix
        )


def _check_length(facts: AnswerFacts, ratio: Ratio, maximum: float) -> Iterator[Finding]:
    low, high = (end - 1 for end in ratio.interval)
    summary = (
        f"Their length changes by {ratio.value - 1:+.1%} ({low:+.1%} to {high:+.1%}), and the "
        f"limit is +{100 * maximum:g}%."
    )
    if (decision := ratio.at_most(1 + maximum)) == "missed":
        yield rules.ANSWER_LENGTH.error("answers", summary, MORE_ACCURATE)
    elif cap_hides_growth(facts):
        capped = facts["original"]["capped"]
        message = (
            f"{capped:.0%} of the original's answers already reach the token limit, which hides "
            "any growth."
        )
        yield rules.TOO_FEW_ITEMS.unchecked("answers", message, "Raise --answer-tokens.")
    elif decision == "undecided":
        message = f"{summary} {_too_few(ratio, 1 + maximum, 'prompts')}"
        yield rules.TOO_FEW_ITEMS.unchecked("answers", message, "Raise --answers.")


def _too_few(ratio: Ratio, limit: float, unit: str) -> str:
    needed = ratio.items_to_decide(limit)
    how_many = f"it needs about {needed:,}" if needed else "at this ratio no number would do"
    return f"{ratio.items:,} {unit} are too few to tell: {how_many}."
