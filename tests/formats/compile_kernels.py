"""Compile every Triton kernel for real GPUs, without one, and print what each uses, as JSON.

    PYTHONPATH=.venv-triton python -m tests.formats.compile_kernels 80 90 100

The solvers run on the meta device at a real model's sizes, and their launches are recorded. The
variants are therefore those that Triton would choose from the real arguments.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu.kernels import quantizers
from quant_pipeline.calibration.methods import GPTQ
from quant_pipeline.calibration.solvers.block_gptq import block_gptq, factorize_blocks, suits_blocks
from quant_pipeline.calibration.solvers.gptq import factorize, gptq
from quant_pipeline.formats import FORMATS, fused
from quant_pipeline.formats.packing import SCALE_DTYPES
from quant_pipeline.formats.rounding import dequantize, round_inputs


def recorded_launches():
    launches = {}

    def record(what, *args):
        outline = (one.dtype if torch.is_tensor(one) else one for one in args)
        launches[what.kernel, what.warps, *outline] = what, args

    fused._count = record
    fused.launch(fused.EMPTY, torch.empty(1, device="meta"))
    activations = torch.empty(64, 7168, dtype=torch.bfloat16, device="meta")
    for quantizer in {format.inputs for format in FORMATS.values()}:
        round_inputs(activations, quantizer, torch.tensor(1.0))
    for quantizer in (one for one in quantizers() if not one.dynamic):
        columns = 256 if quantizer.block[1] else 1152
        weight, hessian = (torch.empty(2, rows, columns, device="meta") for rows in (4096, columns))
        codes, scales = gptq(weight, factorize(hessian, GPTQ), quantizer, GPTQ)
        codes, dtype = codes.to(torch.float8_e4m3fn), SCALE_DTYPES.get(quantizer.scale_type)
        dequantize(codes, scales, quantizer.element)
        packed = codes[..., ::2].to(torch.uint8) if quantizer.element.bits == 4 else codes
        dequantize(packed, scales.to(dtype) if dtype else None, quantizer.element)
        if suits_blocks(quantizer):
            block_gptq(weight, factorize_blocks(hessian, quantizer), quantizer)
    return launches.values()


def compiled_for(capability, launches, **options):
    # Triton keeps one target for each device, so each capability gets its own device number.
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    kernels = (
        fused.find_kernel(what.kernel).run(
            *args, grid=what.programs, warmup=True, num_warps=what.warps, **fused.OPTIONS | options
        )
        for what, args in launches
    )
    return [*{kernel.hash: kernel for kernel in kernels}.values()]


def usage(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        sizes = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    inexact = r"\b(?:div\.full|div\.approx|rcp\.approx|fma\.rn)\.(?:ftz\.)?f32"
    return {
        "kernel": kernel.name,
        "capability": kernel.metadata.target.arch,
        "registers": int(sizes["REG"]),
        "spilled_bytes": int(sizes["STACK"]) + int(sizes["LOCAL"]),
        "inexact": sorted({*re.findall(inexact, kernel.asm["ptx"])}),
    }


if __name__ == "__main__":
    launches = recorded_launches()
    for capability in map(int, sys.argv[1:]):
        for kernel in compiled_for(capability, launches):
            print(json.dumps(usage(kernel)), flush=True)
    # The last line is a planted fault: too few registers, and fused multiply-adds.
    planted = [next(one for one in launches if one[0].kernel.endswith(":quantize_batch_kernel"))]
    print(json.dumps(usage(*compiled_for(90, planted, maxnreg=24, enable_fp_fusion=True))))
