"""What the publishers' own layouts can hold. Each has one scheme, where the others have any mix."""

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.engines.architectures import one_of
from quant_pipeline.engines.contract import PLAIN_FP8, PLAIN_MXFP4
from quant_pipeline.engines.mix import Mix
from quant_pipeline.formats import FORMATS, MXFP4A16

# The models whose experts engines load, with their biases, from the mxfp4 layout.
stacks_experts = one_of("gpt_oss")


def can_hold(layout: str, mix: Mix, config: Config) -> bool:
    """Return whether the export can write this mix in this layout."""
    if layout == PLAIN_MXFP4:
        return stacks_experts(config) and mix.experts == {MXFP4A16} == mix.schemes
    if layout == PLAIN_FP8:
        # DeepSeek-V4's classes take this key for the experts' format, whatever the files hold.
        has_fp4_experts = config.get("expert_dtype") == "fp4"
        return mix.schemes == {FORMATS["fp8_block"]} and not mix.head and not has_fp4_experts
    return MXFP4A16 not in mix.schemes
