"""The default calibration data: the model's own text, or public chats if it is too large."""

import math
from pathlib import Path

from rich.filesize import decimal

from quant_pipeline.checkpoint.files import tensor_shapes
from quant_pipeline.data.sources import SELF
from quant_pipeline.schema.request import Request

# UltraChat 200k (Ding et al., 2023, as filtered by Hugging Face), under the MIT licence.
PUBLIC_CHATS = "HuggingFaceH4/ultrachat_200k@8049631c405ae6576f93f445c6b8166f76f5505a::train_sft"
# Its test split, on which no run calibrates by default.
PUBLIC_TEST_CHATS = PUBLIC_CHATS.replace("::train_sft", "::test_sft")
# The share of a device's memory that generation may count on.
USABLE = 0.9
# An int32 may pack eight weights, each of which may be loaded as a float32.
MAX_BYTES_PER_ELEMENT = 32


def with_default_data(request: Request, config_folder: Path, kind: str, memory: int) -> Request:
    """Choose the data for a device of this `kind` and total `memory`.

    Free memory is not considered, so that a machine always makes the same choice.
    """
    chosen: dict[str, object] = {"calibration": [SELF], "calibration_reason": None}
    if not _surely_fits(config_folder, memory):
        from quant_pipeline.data.generation import bytes_to_generate
        from quant_pipeline.models.skeleton import trusting_remote_code

        with trusting_remote_code(request.trust_remote_code):
            needed = bytes_to_generate(config_folder, kind)
        if needed > USABLE * memory:
            reason = (
                f"The model would need {decimal(needed)} on one device to write its own "
                "calibration data, so it is calibrated on UltraChat 200k, under the MIT licence."
            )
            chosen = {"calibration": [PUBLIC_CHATS], "calibration_reason": reason}
    return request.model_copy(update=chosen)


def _surely_fits(config_folder: Path, memory: int) -> bool:
    """Tell a small model by its files' headers, which saves importing torch."""
    shapes = [*(tensor_shapes(config_folder) or {"": None}).values()]
    elements = sum(math.inf if shape is None else math.prod(shape) for shape in shapes)
    return MAX_BYTES_PER_ELEMENT * elements < memory / 2
