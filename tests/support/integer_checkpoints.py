"""Tiny checkpoints with integer weights, laid out as each quantizer's library writes them (see
benchmarks/formats_write.py)."""

import zlib
from dataclasses import dataclass

import torch
from support.fp8_checkpoints import FUSED, Quantized, fuse, split
from support.tiny_models import TinyModel


@dataclass(frozen=True)
class Scheme:
    layout: str  # gptq, gptq_v2, awq, pack-quantized or int-quantized
    bits: int = 4
    group: int = -1  # 0: one scale in all
    symmetric: bool = True
    order: int = 0  # modules with the same number have the same order; 0 is none
    inputs: str | None = None  # static or token, either with "-zeros"


def pack(codes, bits, places=None):
    """Along the last dimension, as int64."""
    count = 32 // bits
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % count)).unflatten(-1, (-1, count))
    return (codes[..., places or list(range(count))] << bits * torch.arange(count)).sum(-1)


def stored_tensors(scheme, codes, zeros, scales, groups):
    bits = scheme.bits
    if scheme.layout == "awq":
        places = [0, 2, 4, 6, 1, 3, 5, 7]
        return {"qweight": pack(codes.T, 4, places).int(), "qzeros": pack(zeros.T, 4, places).int(), "scales": scales.T}
    if scheme.layout.startswith("gptq"):
        zeros = pack(zeros.T - (1 if scheme.layout == "gptq" else 0), bits).int()
        return {"qweight": pack(codes, bits).int().T, "qzeros": zeros, "scales": scales.T, "g_idx": groups.int()}
    tensors = {"weight_scale": scales[0] if scheme.group == 0 else scales}
    if scheme.layout == "int-quantized":
        return tensors | {"weight": (codes - 128).to(torch.int8)}
    tensors |= {"weight_packed": pack(codes, bits).int(), "weight_shape": torch.tensor(codes.shape)}
    if not scheme.symmetric:
        tensors["weight_zero_point"] = pack(zeros.T, bits).int().T
    return tensors | ({"weight_g_idx": groups.int()} if scheme.order else {})


def quantize_matrix(weight, scheme, generator):
    """The tensors by their names' ends, and what they stand for. Scales and zero points differ widely."""
    rows, cols = weight.shape
    middle = 1 << scheme.bits - 1
    groups = torch.arange(cols) // (scheme.group if scheme.group > 0 else cols)
    shape = (rows, int(groups[-1]) + 1)
    if scheme.order:
        groups = groups[torch.randperm(cols, generator=torch.Generator().manual_seed(scheme.order))]
    spread = torch.rand((1, 1) if scheme.group == 0 else shape, generator=generator).expand(shape)
    scales = (weight.std() * (2 + 2 * spread) / middle).to(
        torch.float16 if "-" not in scheme.layout else torch.bfloat16
    )
    zeros = torch.full(shape, middle) if scheme.symmetric else torch.randint(2 * middle, shape, generator=generator)
    each = scales.float()[:, groups]
    codes = ((weight / each).round().long() + zeros[:, groups]).clamp(0, 2 * middle - 1)
    tensors = stored_tensors(scheme, codes, zeros, scales, groups)
    return {end: tensor.contiguous() for end, tensor in tensors.items()}, (codes - zeros[:, groups]) * each


def declaration(schemes, ignored):
    def gptq(scheme):
        return {"bits": scheme.bits, "group_size": scheme.group, "sym": scheme.symmetric, "desc_act": scheme.order > 0}

    def group(end, scheme):
        weights = {"num_bits": scheme.bits, "type": "int", "symmetric": scheme.symmetric}
        weights |= {"group_size": scheme.group or None, "actorder": "group" if scheme.order else None}
        kind, _, zeros = (scheme.inputs or "").partition("-")
        dynamic = kind == "token"
        inputs = {"type": "int", "strategy": kind if dynamic else "tensor", "dynamic": dynamic, "symmetric": not zeros}
        targets = [f"re:.*{end}$" if end else "Linear"]
        return {"targets": targets, "weights": weights, "input_activations": inputs if kind else None}

    main = schemes[""]
    if main.layout == "awq":
        return {"quant_method": "awq", "bits": 4, "group_size": main.group, "version": "gemm", "zero_point": True}
    if main.layout.startswith("gptq"):
        dynamic = {f"+:.*{end}$": gptq(scheme) for end, scheme in schemes.items() if end}
        settings = {"checkpoint_format": main.layout, "lm_head": "lm_head" not in ignored, "dynamic": dynamic}
        return {"quant_method": "gptq"} | gptq(main) | settings
    groups = {f"group_{number}": group(*entry) for number, entry in enumerate(schemes.items())}
    return {"quant_method": "compressed-tensors", "format": main.layout, "config_groups": groups, "ignore": ignored}


def static_range(module, zeros):
    """A scale and a zero point. Fused parts get different ones."""
    number = zlib.crc32(module.encode())
    return torch.tensor([(3 + number % 5) / 128]), torch.tensor([number % 61 - 30 if zeros else 0], dtype=torch.int8)


def input_rounding(inputs, modules):
    """Of an input that all of `modules` read."""
    ranges = [static_range(module, "zeros" in inputs) for module in modules]

    def rounding(x):
        if inputs == "token":
            scale, zero = x.abs().amax(-1, keepdim=True) / 127, 0
        else:
            low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
            if inputs.startswith("static"):
                ends = ((min, -128), (max, 127))
                low, high = (pick(s * (q - z.float()) for s, z in ranges).to(x.device) for pick, q in ends)
            scale = (high - low) / 255
            zero = (-128 - low / scale).round()
        return (((x / scale).round() + zero).clamp(-128, 127) - zero) * scale

    return rounding


def quantize(model, scheme, *, others=None, ignored=("lm_head",), fused=False):
    """`others` has schemes by the end of a module's name."""
    schemes = (others or {}) | {"": scheme}
    generator = torch.Generator().manual_seed(1)
    tensors = fuse(model.tensors, ("weight", "bias")) if fused else dict(model.tensors)
    dequantized, roundings = {}, {}
    for name in list(tensors):
        module = name.removesuffix(".weight")
        if not module.endswith(("_proj", "lm_head")) or module in ignored:
            continue
        own = next(scheme for end, scheme in schemes.items() if module.endswith(end))
        stored, dequantized[name] = quantize_matrix(tensors.pop(name).float(), own, generator)
        if own.inputs:
            parent, _, short = module.rpartition(".")
            parts = next((parts for parts in FUSED.values() if short in parts), (short,))
            roundings[module] = input_rounding(own.inputs, [f"{parent}.{part}" for part in parts])
            if own.inputs.startswith("static"):
                stored["input_scale"], stored["input_zero_point"] = static_range(module, "zeros" in own.inputs)
        tensors |= {f"{module}.{end}": tensor for end, tensor in stored.items()}
    stored = TinyModel(model.config | {"quantization_config": declaration(schemes, list(ignored))}, tensors)
    return Quantized(stored, model.changed(tensors=split(model, dequantized)), roundings)
