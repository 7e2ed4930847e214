"""Read an engine's log for the cause of a crash, and for silent fallbacks."""

import re
from pathlib import Path

from quant_pipeline.devices.faults import BROKEN, OUT_OF_MEMORY
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding

# Error patterns and their rules. The first pattern that matches wins.
CRASHES = {
    f"{OUT_OF_MEMORY}|{BROKEN}": rules.RESOURCES,
    r"not divisible by|must be divisible|evenly divisible": rules.SHARD_GROUPS,
    r"not initialized from checkpoint|[Mm]issing key": rules.WEIGHTS_KEPT,
    r"some but not all shards|different quantization schemes|[Mm]ixed quant_algo within": (
        rules.FUSED_AGREE
    ),
    r"no module or parameter named|[Uu]nexpected key": rules.TENSOR_NAMES,
    r"Expected packed|architectures? .* not supported": rules.ENGINE_ARCHITECTURE,
    r"[Uu]nknown quant|[Uu]nsupported quant|only supports|[Mm]in(imum)? capability"
    r"|scheme was found|Failed to find a kernel": rules.ENGINE_FORMAT,
    r"size mismatch|mismatched.sizes|[Aa]ttempted to load weight|\.shape == |exceeds dimension": (
        rules.TENSORS_MATCH_SCHEME
    ),
}
# Warnings that mean that the engine is serving something other than the checkpoint.
MISREADINGS = {
    r"is not loaded\.|not found in params_dict|Ignoring compressed-tensors kv_cache_scheme"
    r"|Unknown quantization type": rules.SCALES_CONSUMED,
    r"w1_\w+ must match w3_|scale(_2)? (differs across|is different for)": rules.FUSED_AGREE,
    r"encountered negative scales": rules.SCALES_FINITE,
}
# Engines log this both when the KV cache scales are missing and when they really are 1.
UNIT_CACHE_SCALE = r"KV cache scaling factors? (= )?1\.0"
WEIGHT_ONLY = (
    r"(?i)weight-only (FP[48] compression|via)|served weight-only|MoE weight-only"
    r"|runs .* activations as unquantized"
)
# The engine continued after a line at these log levels, even if the line quotes an error. SGLang
# logs no level, but says when it goes on without a feature or a model class.
HARMLESS = r"\b(DEBUG|INFO|WARNING|\w+Warning)\b|\[[IW]\]| disabled: |Ignore import error"
# The process was killed, by the OOM killer or by a person. A real crash leaves a traceback.
KILLED = r"its process died|exited with status 1(37|43)"
# Python's last line of a traceback, or the reason inside a pydantic error.
EXCEPTION = r"\b[\w.]*(Error|Exception)(: .*|$)|(Value error|Assertion failed), .*"
# These lines only relay a worker's death. The real cause is further up in the log.
RELAYED = r"See root cause|[Ss]ee stack trace|[Ee]xecutor worker|Engine core initialization failed"
# The emulation lacks a kernel: the plugin or vLLM says so, or a compiled op, a Triton kernel, a
# module, CUDA itself or a name that is imported only with CUDA is missing.
NOT_EMULATED = (
    r"NotEmulatedError|not supported .*on CPU|'_OpNamespace'|'function' object is not subscriptable"
    r"|ModuleNotFoundError: No module named '(?!torchcodec|triton_kernels)"
    r"|Torch not compiled with CUDA|Found no NVIDIA driver|No CUDA GPUs are available"
    r"|requires a CUDA or other accelerator"
    r"|NameError: "
    # SGLang reads GPTQ's layout only by converting it for Marlin, which it does only on a GPU.
    r"|Unknown quantization method: gptq\."
)
# What argparse, click and vLLM's own checks say of a wrong flag or value.
BAD_ARGUMENT = (
    r"error: (unrecognized arguments|argument |ambiguous option)"
    r"|Error: (No such option|Invalid value for|Got unexpected extra)"
    r"|invalid (tool call|reasoning) parser|parser '.*' not found"
)
READ_THE_LOG = (
    "Read the engine's log. `run` prints its folder, and Dagster shows it as the step's artifact."
)


class EngineFailure(Exception):
    """An engine crashed, hung or gave an invalid response. `log` is its output until then."""

    def __init__(self, what: str, log: str) -> None:
        super().__init__(what, log)
        self.what = what
        self.log = log


def read_log(path: Path) -> str:
    return re.sub(r"\x1b\[[0-9;]*m", "", path.read_text("utf-8", errors="replace"))


def logged_errors(log: str) -> list[str]:
    """Return the exceptions in a log, apart from relayed and harmless ones."""
    return [
        match[0].strip()[:500]
        for line in log.splitlines()
        if (match := re.search(EXCEPTION, line))
        and not re.search(RELAYED, line)
        and not re.search(HARMLESS, line[: match.start()])
    ]


def explain_failure(engine: str, failure: EngineFailure) -> Finding:
    """Turn a failure into an error that quotes its cause, under the rule that the cause matches."""
    errors = logged_errors(f"{failure.log}\n{failure.what}")
    lines = (line.strip()[:500] for line in reversed(failure.log.splitlines()))
    last_line = next((line for line in lines if line and not re.search(HARMLESS, line)), "")
    matches = (
        (error, rule)
        for error in reversed(errors)
        for pattern, rule in CRASHES.items()
        if re.search(pattern, error)
    )
    cause, rule = next(matches, (errors[-1] if errors else last_line, rules.FIRST_FORWARD))
    message = f"{engine} failed: {failure.what.rstrip('.')}."
    if cause not in failure.what:
        message += f' Its log says: "{cause}"'
    if re.search(KILLED, failure.what) and not errors and "Fatal Python error" not in failure.log:
        rule = rules.RESOURCES
    if rule is rules.FIRST_FORWARD and not re.search(r"(?i)dtype|bfloat16", cause):
        return rule.error(engine, message, READ_THE_LOG)
    return rule.error(engine, message)


def emulation_gap(engine: str, failure: EngineFailure) -> Finding | None:
    """Return an `unchecked` finding if the failure was a kernel that the emulation lacks."""
    errors = logged_errors(failure.log)
    if not (gap := next((error for error in errors if re.search(NOT_EMULATED, error)), None)):
        return None
    message = (
        f'The emulation lacks something that this model needs, so {engine} did not run: "{gap}"'
    )
    return rules.ENGINE_NOT_RUN.unchecked(engine, message, f"Load-test it with {engine} on a GPU.")


def find_misreadings(engine: str, log: str, has_unit_cache_scale: bool = False) -> list[Finding]:
    """Return an error for each logged warning that shows the engine misread the checkpoint."""
    defaulted = {} if has_unit_cache_scale else {UNIT_CACHE_SCALE: rules.SCALES_CONSUMED}
    return [
        rule.error(engine, f'{engine} warned: "{line}"')
        for pattern, rule in (MISREADINGS | defaulted).items()
        if (line := _first_line(pattern, log))
    ]


def rejected_argument(log: str) -> str | None:
    """Return the last line in which the engine rejected its command line, if there is one."""
    return _first_line(BAD_ARGUMENT, "\n".join(reversed(log.splitlines())))


def weight_only_notice(log: str) -> str | None:
    return _first_line(WEIGHT_ONLY, log)


def _first_line(pattern: str, log: str) -> str | None:
    return next((line.strip()[:500] for line in log.splitlines() if re.search(pattern, line)), None)
