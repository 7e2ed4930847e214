"""The engine for a request that names none: the first that can serve the result."""

from pathlib import Path

from quant_pipeline.checkpoint.config import has_experts
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.engines.engine import ignores_rotation
from quant_pipeline.schema.request import Request

# transformers needs no set-up. vLLM is the one server that a CPU can also run.
PREFERRED = ("transformers", "vllm", "sglang", "trtllm")


def with_default_engine(request: Request, folder: Path) -> Request:
    """If none can, the request gets the first that was tried, to be refused with advice."""
    engines = [engine for engine in PREFERRED if not ignores_rotation(engine, request)]
    reason = None
    if engines[0] != PREFERRED[0]:
        reason = f"{PREFERRED[0]} ignores a rotation when it loads a checkpoint."
    first = request.model_copy(update={"engine": engines[:1], "engine_reason": reason})
    config = read_config(folder)
    # transformers reads every format of a dense model that it knows. This saves importing torch.
    if not has_experts(config) and "auto_map" not in config:
        return first
    from quant_pipeline.models.inventory import take_inventory
    from quant_pipeline.models.skeleton import trusting_remote_code
    from quant_pipeline.planning.feasibility import obstacle

    with trusting_remote_code(request.trust_remote_code):
        inventory = take_inventory(folder)
        for engine in engines:
            attempt = request.model_copy(update={"engine": [engine], "engine_reason": reason})
            if (cause := obstacle(attempt, config, inventory)) is None:
                return attempt
            reason = reason or cause
    return first
