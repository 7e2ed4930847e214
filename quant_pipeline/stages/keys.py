"""The table of what each stage reads, from which its cache key is built.

A stage adds to its key only the inputs that have to be computed, such as a data file's digest.
`tests/stages/test_keys.py` checks the table against what the stages really read.
"""

import os
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from quant_pipeline.checkpoint.file_names import is_card_or_licence
from quant_pipeline.devices.gpus import device_kind, device_models, device_names
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.process import libraries as lib
from quant_pipeline.schema import steps
from quant_pipeline.schema.request import BUDGETS, UNREAD, Request
from quant_pipeline.store.artifacts import MissingArtifact, Store
from quant_pipeline.store.chain import Chain

# These variables lower the precision of a GPU's float32 matrix products.
CUDA_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")


@dataclass(frozen=True)
class Reads:
    """The inputs of one stage."""

    # The steps whose code the stage runs.
    code: tuple[steps.Step, ...]
    options: tuple[str, ...] = ()
    # The earlier stages whose files it opens.
    upstream: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    # Whether it reads the source's weights, and whether it computes on the request's device.
    weights: bool = True
    device: bool = True
    # Whether it shares its work among ranks. The number of ranks changes the order of sums.
    ranks: bool = False


_SERVING = ("engine", "gpu", "tp", "ep")
# These change only the serve command.
_SERVER = ("context", "engine_arg")
_PLANNING = ("format", "method", "fold", "kv_cache", "rotate", "exclude", "layer", "dequantize")
_BUDGET = (*BUDGETS, "scorer")
_LOAD = (
    "compare_original",
    "original_tp",
    "max_first_token_ms",
    "max_token_ms",
    "min_tokens_per_second",
)
_SCORING = ("ep", *_SERVER, "concurrency", "task_limit", "task_repeats", "task_chat")
_ENGINE = (*lib.RUNTIME, *lib.TOKENIZING, *lib.LOADING)

READS = {
    "recipe": Reads(
        (steps.REHEARSAL,),
        (*_PLANNING, *_SERVING, *_BUDGET, "engine_reason", "like_notes", "calibration_reason"),
        libraries=lib.RUNTIME,
        device=False,
    ),
    # Neither the weights nor the size of the budget is in the key, so the rehearsal is reused.
    "rehearsal": Reads(
        steps.REHEARSED,
        (*_PLANNING, *_SERVING, *_SERVER, "scorer", "concurrency"),
        libraries=(*_ENGINE, *lib.PACKING, *lib.SEARCHING),
        weights=False,
    ),
    # The format is not in the key, so the formats share one set of tokens.
    "dataset": Reads(
        (steps.DATA,),
        ("column", "samples", "length"),
        libraries=(*lib.RUNTIME, *lib.TOKENIZING, *lib.READING, *lib.IMAGES),
        weights=False,
        device=False,
    ),
    # The spec has the candidate formats but not the budget, so another budget reuses these two.
    "calibration": Reads((steps.CALIBRATION,), (), ("dataset",), lib.RUNTIME, ranks=True),
    "scores": Reads(
        (steps.SEARCH,), ("scorer",), ("dataset", "calibration"), lib.RUNTIME, ranks=True
    ),
    # The search also runs calibration's code, to refit the plans that it measures.
    "search": Reads(
        (steps.CALIBRATION, steps.SEARCH),
        _BUDGET,
        ("dataset", "calibration", "scores"),
        (*lib.RUNTIME, *lib.SEARCHING),
        ranks=True,
    ),
    "export": Reads(
        (steps.EXPORT,), _SERVING, ("search",), (*lib.RUNTIME, *lib.TOKENIZING, *lib.PACKING)
    ),
    # Measurements of the original model have neither the format nor the budget in their key.
    "original": Reads((steps.LOAD_TEST,), (), ("dataset",), lib.RUNTIME, ranks=True),
    "load_test": Reads(
        (steps.LOAD_TEST,),
        (*_SERVING, *_SERVER, *_LOAD, "kv_cache", "rotate", "max_kl", "require_ran", "concurrency"),
        ("dataset", "search", "export"),
        _ENGINE,
        ranks=True,
    ),
    "original_tasks": Reads(
        (steps.TASKS,),
        ("tp", "original_tp", *_SCORING),
        (),
        (*_ENGINE, *lib.SCORING),
    ),
    "checkpoint_tasks": Reads(
        (steps.TASKS,),
        ("tp", "kv_cache", *_SCORING),
        ("export",),
        (*_ENGINE, *lib.SCORING),
    ),
    "tasks": Reads(
        (steps.TASKS,),
        ("min_recovery", "max_length_increase", "task_limit", "task_repeats"),
        ("original_tasks", "checkpoint_tasks"),
        ("numpy", "scipy"),
        weights=False,
        device=False,
    ),
}
# Keys hold what these options resolve to, such as a file's digest or a GPU's model, and not their
# values. A file can therefore move, and a GPU can be swapped for another of the same model.
RESOLVED = {
    *("like", "given"),
    *("model", "revision", "calibration", "evaluation", "device", "adapter"),
    *("task", "task_path", "answers", "answer_tokens"),
}


def keyed_everywhere(request: Request) -> set[str]:
    """Name the options that enter every key because `READS` doesn't classify them.

    That is meant only for `trust_remote_code`. For a forgotten option, it is wasteful but safe.
    """
    classified = {name for reads in READS.values() for name in reads.options} | RESOLVED | UNREAD
    return type(request).model_fields.keys() - classified


def declared_inputs(store: Store, chain: Chain, reads: Reads, model: str) -> dict[str, Any]:
    """Return the values of the inputs in `reads`. `model` is the digest of the source's files."""
    request, libraries = chain.request, reads.libraries
    inputs: dict[str, Any] = {
        "versions": [step.version for step in reads.code],
        "options": chain.options(*reads.options, *sorted(keyed_everywhere(request))),
        # Without a budget, the chain has no scores.
        "inputs": {
            stage: files_digest(store, stage, chain.keys[stage])
            for stage in reads.upstream
            if stage in chain.keys
        },
    }
    if reads.weights:
        inputs["model"] = model
    if "dataset" in inputs["inputs"] and chain.outcome(store, "dataset").facts.get("images"):
        libraries += lib.IMAGES
    if reads.device:
        ranks = len(device_names(request.device)) if reads.ranks else 1
        inputs["device"] = f"{ranks} x {' or '.join(device_models(request.device))}"
        kind = device_kind(request.device)
        libraries += lib.COMPILERS[kind]
        if kind == "cuda":
            inputs["variables"] = {name: os.environ.get(name) for name in CUDA_VARIABLES}
    return inputs | {"libraries": lib.versions(libraries)}


def files_digest(store: Store, stage: str, key: str) -> str:
    """Return the digest of an artifact's files, which represents the artifact in downstream keys.

    The artifact's own key would not do, because rebuilding it on other threads or with smaller
    batches may give other bytes. The model card and licence are omitted, since they affect nothing.
    """
    if (manifest := store.manifest(stage, key)) is None:
        raise MissingArtifact(stage, key)
    files = manifest.files
    return value_digest(
        {n: files[n] for n in files if not is_card_or_licence(PurePosixPath(n).name)}
    )
