"""The steps of a run, their order, and the checks that block each one.

`STEPS` is the only place that sets the order. The Dagster graph, the rehearsal, the estimator and
the report all follow it. `stages/pipeline.py` shows the function that runs each step.
"""

from dataclasses import dataclass

# The check that a refused request fails.
FEASIBLE = "request_is_feasible"


@dataclass(frozen=True, eq=False)
class Step:
    title: str
    # The Dagster asset that runs the step.
    asset: str
    # This is part of its artifacts' cache keys. Raise it when the step's results change.
    version: int
    # A description of each check, by the check's name.
    checks: dict[str, str]


REHEARSAL = Step(
    "Rehearsal",
    "calibration_dataset",
    7,
    {
        FEASIBLE: "The model's real dimensions suit the format, the parallel size, "
        "the rotation, the budget and every chosen engine.",
        "layers_get_their_own_inputs": "Run one at a time, the layers of a small twin of the model "
        "compute what the whole twin does: each gets its own mask and positions (FP-Quant#20).",
        "rehearsal_passes": "The twin passes through calibration, the search, the export and each "
        "engine that can run here, and all of their checks.",
    },
)
DATA = Step(
    "Calibration data",
    "calibration_dataset",
    3,
    {
        "enough_real_tokens": "Every sequence asked for is there, and is real data, not padding.",
        "no_overlap": "No document or sequence of the held-out data is also used for calibration.",
    },
)
CALIBRATION = Step(
    "Calibration",
    "calibrated_model",
    4,
    {
        "folding_kept_function": "Each layer computes what it did before scales were folded "
        "into it.",
        "scales_are_finite": "Every scale is finite and positive in the type that stores it.",
        "every_layer_covered": "Every planned layer and expert has codes, and saw "
        "calibration data.",
    },
)
SEARCH = Step(
    "Search",
    "mixed_precision_search",
    2,
    {
        "loss_is_finite": (
            "The scored model has its output head and gives a finite loss, and every score is "
            "finite (Model-Optimizer#957)."
        ),
        "budget_holds": "The plan is within bits, scales included, or within max_kl.",
        "fused_members_agree": "Layers that an engine fuses share one format.",
    },
)
EXPORT = Step(
    "Export",
    "exported_checkpoint",
    6,
    {
        "files_meet_contract": "Tensors, scales and configs are what each chosen engine expects.",
        "engine_maps_every_tensor": "Names and shapes survive each engine version's own weight "
        "mapper for this architecture (TensorRT-LLM#14561).",
        "nothing_is_lost": "Every tensor of the source is there, with its tokenizer, chat template "
        "and config.",
        "logits_match_plan": "Logits computed from the files match those of the calibrated model.",
    },
)
LOAD_TEST = Step(
    "Load test",
    "engine_load_test",
    4,
    {
        "loads_every_tensor": "Each engine consumes every tensor, with no warning of a fallback.",
        "generates_with_default_options": (
            "A fresh process loads the files with default options and generates. "
            "The dtypes that it can't run are named for the model card (auto-round#1657)."
        ),
        "agrees_with_reference": "Each engine's output matches the calibrated model's.",
        "within_quality_limit": (
            "KL on held-out data is within the limit, and within 1.2 times that of RTN. "
            "It holds on long sequences, and tool calls still parse."
        ),
        "serves_under_load": "Concurrent requests succeed, within any limits on latency and speed.",
        "required_engines_ran": "With require_ran, every engine really ran.",
    },
)
TASKS = Step(
    "Tasks",
    "engine_load_test",
    4,
    {
        "tasks_recover": "On each task, the score is shown to be at least min_recovery of the "
        "original's, on the same items.",
        "answers_keep_their_length": "Answers are shown to be at most max_length_increase longer "
        "than the original's.",
    },
)
PUBLISHING = Step(
    "Publishing",
    "engine_load_test",
    1,
    {
        "passes_the_watch_lists_gates": "No limit is undecided. A watched model's engines all ran, "
        "it is not much worse than the published release, and the team's own command passes."
    },
)

STEPS = (REHEARSAL, DATA, CALIBRATION, SEARCH, EXPORT, LOAD_TEST, TASKS, PUBLISHING)
# The Dagster assets. Each one depends on the one before it.
ASSETS = tuple(dict.fromkeys(step.asset for step in STEPS))
# The steps that the rehearsal runs on the twin, which gets random tokens and is never published.
REHEARSED = tuple(step for step in STEPS if step not in (DATA, TASKS, PUBLISHING))


def of_asset(asset: str) -> list[Step]:
    return [step for step in STEPS if step.asset == asset]


def asset_before(asset: str) -> str | None:
    position = ASSETS.index(asset)
    return ASSETS[position - 1] if position else None
