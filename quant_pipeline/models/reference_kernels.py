"""Keep transformers on its torch code where `fla`, `causal_conv1d` or `mamba_ssm` is installed.

transformers calls their CUDA kernels on any device, including the CPU and meta. On a GPU they are
unsuitable too, because they tune themselves by timing, so their results can vary between runs.
"""

from transformers.integrations import hub_kernels


def use_reference_kernels() -> None:
    """Switch this process to the torch code, even in model classes that are already imported."""
    # This check, which guards nothing else in that module, is transformers' only such switch.
    hub_kernels.is_torchdynamo_exporting = lambda: True
