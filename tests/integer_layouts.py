"""Save a tiny model as other tools publish integer weights. The packing is done bit by bit."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

# The output that each place in one of AWQ's words holds, by the number of bits.
AWQ_ORDER = {4: [0, 2, 4, 6, 1, 3, 5, 7], 8: [0, 2, 1, 3]}


def publish(source, folder, layout, bits=4, group=32, symmetric=True, act_order=False, **declared):
    """Quantize with RTN into `folder`, and return the dequantized weights by name.

    `layout` is gptq, gptq_v2, awq or compressed-tensors. `declared` changes the config.
    """
    shutil.copytree(source, folder)
    tensors = {name: x.clone() for name, x in load_file(source / "model.safetensors").items()}
    chance, values = torch.Generator().manual_seed(0), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors.pop(name).float()
        columns = weight.shape[1]
        order = torch.randperm(columns, generator=chance) if act_order else torch.arange(columns)
        groups = order // (group or columns)
        codes, scales, zeros = _quantize(weight, groups, bits, symmetric)
        values[name] = (codes - zeros[:, groups]) * scales[:, groups]
        parts = _stored(layout, codes, scales.bfloat16(), zeros, groups.int(), bits)
        unused = {"weight_zero_point": symmetric, "weight_g_idx": not act_order}
        for leaf in (leaf for leaf in parts if not unused.get(leaf)):
            tensors[name.removesuffix("weight") + leaf] = parts[leaf].contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = _config(layout, bits, group, symmetric, act_order) | declared
    (folder / "config.json").write_text(json.dumps(config))
    return values


def _quantize(weight, groups, bits, symmetric):
    members = [weight[:, groups == group] for group in groups.unique()]
    low = torch.stack([x.amin(1).clamp(max=0) for x in members], 1)
    high = torch.stack([x.amax(1).clamp(min=0) for x in members], 1)
    top = 2**bits - 1
    spans = 2 * torch.maximum(high, -low) if symmetric else high - low
    scales = (spans / top).bfloat16().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    zeros = zeros.clamp(0, top)
    return (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top), scales, zeros


def _pack(values, bits, order=None):
    """Pack the last axis into words, the first value in the lowest bits."""
    places = values.long().unflatten(-1, (-1, 32 // bits)) % 2**bits
    places = places[..., order] if order else places
    return (places << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def _stored(layout, codes, scales, zeros, groups, bits):
    if layout == "awq":
        qweight, qzeros = (_pack(x.T, bits, AWQ_ORDER[bits]) for x in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}
    if layout == "compressed-tensors":
        return {
            "weight_packed": _pack(codes, bits),
            "weight_scale": scales,
            "weight_zero_point": _pack(zeros.T, bits).T,
            "weight_g_idx": groups,
            "weight_shape": torch.tensor(codes.shape),
        }
    qzeros = _pack(zeros.T - int(layout == "gptq"), bits)
    return {"qweight": _pack(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}


def _config(layout, bits, group, symmetric, act_order):
    shared = {"bits": bits, "group_size": group or -1}
    if layout == "awq":
        return shared | {"quant_method": "awq", "zero_point": not symmetric, "version": "GEMM"}
    if layout != "compressed-tensors":
        more = {"sym": symmetric, "desc_act": act_order, "checkpoint_format": layout}
        return shared | {"quant_method": "gptq", **more}
    weights = {
        "type": "int",
        "num_bits": bits,
        "symmetric": symmetric,
        "strategy": "group" if group else "channel",
        "group_size": group,
        "actorder": "group" if act_order else None,
    }
    return {
        "quant_method": layout,
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head", "re:.*mlp.gate$"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }
