"""The checkpoint's scores and answers beside the original's, held to the request's limits."""

from collections.abc import Iterator
from statistics import fmean

from quant_pipeline.schema import rules
from quant_pipeline.schema.facts import AnswerFacts, TaskFacts, TaskScore, cap_hides_growth
from quant_pipeline.schema.findings import Finding, Outcome
from quant_pipeline.schema.request import Options
from quant_pipeline.tasks.job import Answer, Item, Listed, Scored
from quant_pipeline.tasks.paired import Ratio

MORE_ACCURATE = "Spend more bits with --bits or --layer, or use --method max."


def judge(
    options: Options,
    engine: str,
    listed: dict[str, Listed],
    original: Scored,
    ours: Scored,
    cap: int,
) -> Outcome:
    facts: TaskFacts = {"engine": engine, "tasks": {}}
    recovery: list[Finding] = []
    length: list[Finding] = []
    for name, task in listed.items():
        pair = original["tasks"][name], ours["tasks"][name]
        theirs, own = ([item["score"] for item in items] for items in pair)
        ratio = Ratio.of(theirs, own, identical=pair[0] == pair[1])
        facts["tasks"][name] = _task_score(task["metric"], *pair, ratio)
        if options.min_recovery is not None:
            recovery += _check_recovery(name, ratio, options.min_recovery, options.task_limit)
    if ours["answers"]:
        answers = original["answers"], ours["answers"]
        # An answer of no tokens still has its end.
        theirs, own = ([max(1.0, one["tokens"]) for one in some] for some in answers)
        ratio = Ratio.of(theirs, own, identical=answers[0] == answers[1])
        assert ratio
        facts["answers"] = _answer_facts(*answers, ratio, cap)
        if options.max_length_increase is not None:
            length += _check_length(facts["answers"], ratio, options.max_length_increase)
    return Outcome(facts, {"tasks_recover": recovery, "answers_keep_their_length": length})


def _task_score(
    metric: str, original: list[Item], ours: list[Item], ratio: Ratio | None
) -> TaskScore:
    return {
        "metric": metric,
        "items": len(ours),
        "original": fmean(item["score"] for item in original),
        "quantized": fmean(item["score"] for item in ours),
        "recovery": ratio.value if ratio else None,
        "interval": ratio.interval if ratio else None,
        "flipped": fmean(a["answer"] != b["answer"] for a, b in zip(original, ours, strict=True)),
    }


def _answer_facts(
    original: list[Answer], ours: list[Answer], ratio: Ratio, cap: int
) -> AnswerFacts:
    def means(answers: list[Answer]) -> dict[str, float]:
        return {key: fmean(one[key] for one in answers) for key in Answer.__annotations__}  # type: ignore[literal-required]

    return {
        "prompts": len(ours),
        "most_tokens": cap,
        "original": means(original),
        "quantized": means(ours),
        "increase": ratio.value - 1,
        "interval": [end - 1 for end in ratio.interval],
    }


def _check_recovery(
    name: str, ratio: Ratio | None, least: float, most_items: int | None
) -> Iterator[Finding]:
    if ratio is None:
        message = "The original scores 0 on these items, so there is nothing to recover."
        yield rules.TOO_FEW_ITEMS.unchecked(name, message, "Score more items, or an easier task.")
        return
    low, high = ratio.interval
    found = (
        f"It recovers {ratio.value:.1%} of the original's score ({low:.1%} to {high:.1%}), and the "
        f"limit is {100 * least:g}%."
    )
    if (decision := ratio.at_least(least)) == "missed":
        yield rules.TASK_RECOVERY.error(name, found, MORE_ACCURATE)
    elif decision == "undecided":
        more = "Raise or drop --task-limit" if most_items else "Choose a larger task"
        fix = f"{more}, or lower --min-recovery."
        yield rules.TOO_FEW_ITEMS.unchecked(name, f"{found} {_too_few(ratio, least, 'items')}", fix)


def _check_length(facts: AnswerFacts, ratio: Ratio, most: float) -> Iterator[Finding]:
    low, high = (end - 1 for end in ratio.interval)
    found = (
        f"Their length changes by {ratio.value - 1:+.1%} ({low:+.1%} to {high:+.1%}), and the "
        f"limit is +{100 * most:g}%."
    )
    if (decision := ratio.at_most(1 + most)) == "missed":
        yield rules.ANSWER_LENGTH.error("answers", found, MORE_ACCURATE)
    elif cap_hides_growth(facts):
        capped = facts["original"]["capped"]
        message = f"{capped:.0%} of the original's reach the cap already, which hides any growth."
        yield rules.TOO_FEW_ITEMS.unchecked("answers", message, "Raise --answer-tokens.")
    elif decision == "undecided":
        message = f"{found} {_too_few(ratio, 1 + most, 'prompts')}"
        yield rules.TOO_FEW_ITEMS.unchecked("answers", message, "Raise --answers.")


def _too_few(ratio: Ratio, limit: float, things: str) -> str:
    needed = ratio.items_to_decide(limit)
    how_many = f"it needs about {needed:,}" if needed else "at this ratio no number would do"
    return f"{ratio.items:,} {things} are too few to tell: {how_many}."
