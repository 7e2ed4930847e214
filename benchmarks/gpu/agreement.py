"""Check that a device computes what the CPU does. Each check yields a difference and its limit."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.gpu.kernels import kernel_differences
from benchmarks.gpu.models import SMALL, Calibration, RandomModel, random_tokens, write_config
from quant_pipeline.calibration.codes import LayerCodes
from quant_pipeline.calibration.solvers.block_gptq import block_gptq, factorize_blocks
from quant_pipeline.calibration.solvers.cholesky import invert_in_panels
from quant_pipeline.calibration.solvers.gptq import accumulate_hessian, symmetric_
from quant_pipeline.formats import FORMATS, e4m3
from quant_pipeline.formats.rounding import round_to_nearest, scale_blocks_
from quant_pipeline.formats.scheme import NVFP4

Check = tuple[str, float, float]


def checks(device: str, folder: Path) -> Iterator[Check]:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(4096, 512, generator=generator).bfloat16()
    accumulate_hessian(hessian := torch.zeros(512, 512, device=device), x.to(device))
    exact = x.double().T @ x.double()
    yield "Hessian", float((symmetric_(hessian).cpu() - exact).norm() / exact.norm()), 1e-4

    inverse = invert_in_panels(hessian.expand(2, -1, -1), 200)[0].cpu()
    yield (
        "Inverse of the Hessian",
        float((inverse.double() @ exact - torch.eye(512)).abs().max()),
        1e-3,
    )

    for name, format in FORMATS.items():
        codes = [
            e4m3.encode(round_to_nearest(x[:256].float().to(one), format.weights)[0]).cpu()
            for one in ("cpu", device)
        ]
        # A GPU divides by a constant by multiplying by its reciprocal, which changes a few ties.
        yield f"{name} codes that differ", _share(*(one.view(torch.uint8) for one in codes)), 2e-3

    if find_spec("triton"):
        for name, share, limit in kernel_differences(device):
            yield f"Triton's {name}, values that differ", share, limit

    cpu, on_device = (_error_with_dynamic_groups(x.float(), one) for one in ("cpu", device))
    yield "Error with the dynamic groups of max", abs(on_device / cpu - 1), 0.01

    for name, config in SMALL.items():
        for method in ("gptq", "best"):
            cpu, on_device = (
                _layer_error(write_config(config, folder), method, d) for d in ("cpu", device)
            )
            yield f"{name}, {method}: error of the layer", abs(on_device / cpu - 1), 0.05


def _error_with_dynamic_groups(x: torch.Tensor, device: str) -> float:
    x = x.to(device)
    weight, inputs = x[None, :128], x[None] + x[:, :1]
    hessian = inputs.mT @ inputs
    codes, scales = block_gptq(weight, factorize_blocks(hessian, NVFP4), NVFP4)
    error = weight - scale_blocks_(codes.contiguous(), scales)
    return float((error @ hessian * error).sum())


def _layer_error(folder: Path, method: str, device: str) -> float:
    """Return the quantized layer's error on held-out tokens.

    Devices are compared by this error, because tiny numerical differences change GPTQ's codes.
    """
    model = RandomModel(folder, device)
    tokens, others = random_tokens(model, 24, 128).split(16)
    fitted = Calibration(model, method, tokens).run()
    overlay = LayerCodes(fitted.candidates[0], fitted.changed).overlay(None, model.device)
    states = model.embed(others)
    original, quantized = (
        torch.cat([batch.hidden for batch in model.layer(0, one).run(states)]).float()
        for one in (None, overlay)
    )
    return float((quantized - original).norm(dim=-1).median())


def _share(a: torch.Tensor, b: torch.Tensor) -> float:
    return float((a != b).float().mean())
