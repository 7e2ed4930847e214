"""What each stage reads. Its key is made from this table, so that it holds every input.

A stage adds to its key only what has to be computed, such as the digest of a file of text.
`tests/stages/test_keys.py` holds the table to what the stages really do.
"""

import os
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from quant_pipeline.checkpoint.source_files import is_paperwork
from quant_pipeline.devices.gpus import device_kind, device_models, device_names
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.process import libraries as lib
from quant_pipeline.schema import steps
from quant_pipeline.schema.request import UNREAD, Request
from quant_pipeline.store.artifacts import MissingArtifact, Store
from quant_pipeline.store.chain import Chain

# These lower the precision of a GPU's float32 matrix products.
CUDA_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")


@dataclass(frozen=True)
class Reads:
    # The steps whose code it runs.
    code: tuple[steps.Step, ...]
    options: tuple[str, ...] = ()
    # The stages whose files it opens.
    upstream: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    # Whether it reads the source's weights, and whether it computes on the request's device.
    weights: bool = True
    device: bool = True
    # Whether it shares its work among ranks. Their number changes the order of its sums.
    ranks: bool = False


_SERVING = ("engine", "gpu", "tp")
_PLANNING = ("format", "method", "fold", "kv_cache", "rotate", "exclude", "layer")
_BUDGET = ("bits", "max_kl", "scorer")
_LOAD = ("compare_original", "max_first_token_ms", "max_token_ms", "min_tokens_per_second")
_ENGINE = (*lib.RUNTIME, *lib.TOKENIZING, *lib.LOADING)

READS = {
    "recipe": Reads(
        (steps.REHEARSAL,),
        (*_PLANNING, *_SERVING, *_BUDGET, "engine_reason"),
        libraries=lib.RUNTIME,
        device=False,
    ),
    # Neither the weights nor the size of the budget is in the key, so neither rehearses again.
    "rehearsal": Reads(
        steps.REHEARSED,
        (*_PLANNING, *_SERVING, "scorer", "concurrency"),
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
    # The recipe holds the candidates and not the budget, so another budget reuses these two.
    "calibration": Reads((steps.CALIBRATION,), (), ("dataset",), lib.RUNTIME, ranks=True),
    "scores": Reads(
        (steps.SEARCH,), ("scorer",), ("dataset", "calibration"), lib.RUNTIME, ranks=True
    ),
    # It calibrates again for the plans that it tries.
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
    # What is measured of the original has neither the format nor the budget in its key.
    "original": Reads((steps.LOAD_TEST,), (), ("dataset",), lib.RUNTIME, ranks=True),
    "load_test": Reads(
        (steps.LOAD_TEST,),
        (*_SERVING, *_LOAD, "kv_cache", "rotate", "max_kl", "require_ran", "concurrency"),
        ("dataset", "search", "export"),
        _ENGINE,
        ranks=True,
    ),
    "original_tasks": Reads(
        (steps.TASKS,), ("tp", "concurrency", "task_limit"), (), (*_ENGINE, *lib.SCORING)
    ),
    "checkpoint_tasks": Reads(
        (steps.TASKS,),
        ("tp", "concurrency", "task_limit", "kv_cache"),
        ("export",),
        (*_ENGINE, *lib.SCORING),
    ),
    "tasks": Reads(
        (steps.TASKS,),
        ("min_recovery", "max_length_increase", "task_limit"),
        ("original_tasks", "checkpoint_tasks"),
        ("numpy", "scipy"),
        weights=False,
        device=False,
    ),
}
# Keys hold what these name or come to, so that a file can move, and a GPU be swapped for its like.
RESOLVED = {
    *("model", "revision", "calibration", "evaluation", "device"),
    *("task", "task_path", "answers", "answer_tokens"),
}


def keyed_everywhere(request: Request) -> set[str]:
    """`trust_remote_code`, and any option that the table omits, which is wasteful but safe."""
    classified = {name for reads in READS.values() for name in reads.options} | RESOLVED | UNREAD
    return type(request).model_fields.keys() - classified


def declared_inputs(store: Store, chain: Chain, reads: Reads, model: str) -> dict[str, Any]:
    """`model` stands for the source's weights and the files beside them."""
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
    """Stands for an artifact in the keys downstream.

    Its key would not do: made again under the same key, on other threads or with smaller batches,
    it may get other bytes. The model card and licence are left out, as no stage computes with them.
    """
    if (manifest := store.manifest(stage, key)) is None:
        raise MissingArtifact(stage, key)
    files = manifest.files
    return value_digest({n: files[n] for n in files if not is_paperwork(PurePosixPath(n).name)})
