"""The steps of a run, in order, with the checks that block each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    title: str
    asset: str
    # Part of its artifacts' keys. Raise it by hand when the step's results change.
    version: int
    # What must hold, by the check's name.
    checks: dict[str, str]


REHEARSAL = Step(
    "Rehearsal",
    "calibration_dataset",
    6,
    {
        "request_is_feasible": "The model's real dimensions suit the format, the parallel size, "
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
    2,
    {
        "enough_real_tokens": "Every sequence asked for is there, and is text rather than padding.",
        "no_overlap": "No document or sequence of the held-out part is also used for fitting.",
    },
)
CALIBRATION = Step(
    "Calibration",
    "calibrated_model",
    1,
    {
        "folding_kept_function": "Each layer computes what it did before scales were folded "
        "into it.",
        "scales_are_finite": "Every scale is finite and positive in the type that stores it.",
        "every_layer_covered": "Every planned layer and expert has codes, and saw "
        "calibration text.",
    },
)
SEARCH = Step(
    "Search",
    "mixed_precision_search",
    1,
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
    5,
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
    3,
    {
        "loads_every_tensor": "Each engine consumes every tensor, with no warning of a fallback.",
        "generates_with_default_options": (
            "A fresh process loads the files with default options and generates. "
            "The dtypes that it can't run are named for the model card (auto-round#1657)."
        ),
        "agrees_with_reference": "Each engine computes what the plan computes, on the same tokens.",
        "within_quality_limit": (
            "KL on held-out text is within the limit, and within 1.2 times nearest rounding's."
        ),
        "serves_under_load": "Concurrent requests succeed, within any limits on latency and speed.",
        "required_engines_ran": "With require_ran, every engine really ran.",
    },
)
TASKS = Step(
    "Tasks",
    "engine_load_test",
    1,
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
# Those that the twin passes through, on random tokens.
REHEARSED = (REHEARSAL, CALIBRATION, SEARCH, EXPORT, LOAD_TEST)
