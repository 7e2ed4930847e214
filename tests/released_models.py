"""Small models rewritten as makers release theirs, each beside its decoded copy."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def block_fp8(weight):
    """Codes, float32 scales and what they stand for. The last blocks may be partial."""
    rows, columns = weight.shape[-2:]
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % 128, 0, -rows % 128))
    scales = padded.unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128)).abs().amax((-3, -1)) / 448
    spread = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :columns]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def mxfp4(weight):
    """Packed codes [..., row, block, 16], biased exponents and what they stand for."""
    blocks = weight.float().unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes = (blocks[..., None] / exponents[..., None].exp2() - FP4).abs().argmin(-1)
    packed = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
    values = (FP4[codes] * exponents.exp2()).flatten(-2)
    return packed, (exponents[..., 0] + 127).to(torch.uint8), values


def as_deepseek_v3(name, weight):
    if name.endswith(("_proj.weight", "_mqa.weight", "experts.gate_up_proj", "experts.down_proj")):
        codes, scales, values = block_fp8(weight)
        return {name: codes, f"{name}_scale_inv": scales}, values
    return None


def as_deepseek_v4(name, weight):
    if ".experts." in name:
        packed, exponents, values = mxfp4(weight)
        scale = name.replace(".weight", ".scale")
        codes = packed.flatten(-2).view(torch.int8)
        return {name: codes, scale: exponents.view(torch.float8_e8m0fnu)}, values
    return None


def as_gpt_oss(name, weight):
    if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        packed, exponents, values = mxfp4(weight.mT)
        return {f"{name}_blocks": packed, f"{name}_scales": exponents}, values.mT
    return None


def release(source, encode=as_deepseek_v3, config=BLOCK_FP8):
    """The folders of the quantized release and of its decoded copy, beside `source`."""
    released, decoded = {}, {}
    for name, weight in load_file(source / "model.safetensors").items():
        parts, values = encode(name, weight) or ({name: weight}, weight)
        released |= parts
        decoded[name] = values.to(weight.dtype)
    folders = source.with_name("released"), source.with_name("decoded")
    for folder, tensors in zip(folders, (released, decoded), strict=True):
        shutil.copytree(source, folder)
        dense = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(dense, folder / "model.safetensors", {"format": "pt"})
    declared = json.loads((source / "config.json").read_text()) | {"quantization_config": config}
    (folders[0] / "config.json").write_text(json.dumps(declared))
    return folders
