"""Tiny FP8 checkpoints, laid out as each quantizer's library writes them (see benchmarks/formats_write.py)."""

from dataclasses import dataclass

import torch
from accuracy_reference import BLOCK, round_fp8, round_groups
from support.tiny_models import TinyModel

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# The largest input that each module's static scale allows for. Of a fused product's parts, one alone clips nothing.
INPUT_RANGES = {"q_proj": 1.0, "k_proj": 5.3, "v_proj": 0.7, "o_proj": 3.1, "gate_proj": 5.3, "up_proj": 0.9}


@dataclass(frozen=True)
class Scheme:
    weights: str  # tensor, channel or block
    inputs: str | None  # static, token or group


def compressed_tensors(schemes, ignored):
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True, "group_size": None}
    inputs = {
        "static": fp8 | {"strategy": "tensor", "dynamic": False},
        "token": fp8 | {"strategy": "token", "dynamic": True},
        "group": fp8 | {"strategy": "group", "dynamic": True, "group_size": BLOCK},
        None: None,
    }
    groups = {}
    for number, (end, scheme) in enumerate(schemes.items()):
        block = {"block_structure": [BLOCK, BLOCK]} if scheme.weights == "block" else {}
        groups[f"group_{number}"] = {
            "targets": [f"re:.*{end}$" if end else "Linear"],
            "weights": fp8 | {"strategy": scheme.weights, "dynamic": False} | block,
            "input_activations": inputs[scheme.inputs],
            "output_activations": None,
            "format": "float-quantized" if scheme.inputs else "naive-quantized",
        }
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ignored}


def fp8(schemes, ignored):
    config = {"quant_method": "fp8", "activation_scheme": "static" if schemes[""].inputs == "static" else "dynamic"}
    if schemes[""].weights == "block":
        return config | {"weight_block_size": [BLOCK, BLOCK], "modules_to_not_convert": ignored}
    return config | {"ignored_layers": ignored}


def modelopt(schemes, ignored):
    algorithm = {"tensor": "FP8", "channel": "FP8_PER_CHANNEL_PER_TOKEN", "block": "FP8_PB_WO"}[schemes[""].weights]
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ignored}


def quark(schemes, ignored):
    def tensor(scaling, dynamic, **more):
        return {"dtype": "fp8_e4m3", "qscheme": f"per_{scaling}", "is_dynamic": dynamic} | more

    def layer(scheme):
        inputs = {
            "static": tensor("tensor", False),
            "token": tensor("channel", True, ch_axis=1),
            "group": tensor("group", True, group_size=BLOCK),
            None: None,
        }
        weight = tensor(scheme.weights, False, ch_axis=0, block_size=[BLOCK, BLOCK])
        return {"weight": weight, "input_tensors": inputs[scheme.inputs], "output_tensors": None, "bias": None}

    return {
        "quant_method": "quark",
        "global_quant_config": layer(schemes[""]),
        "layer_quant_config": {f"*{end}": layer(scheme) for end, scheme in schemes.items() if end},
        "exclude": ignored,
        "export": {"weight_format": "real_quantized"},
    }


def stored_scale(dialect, weights, scale):
    """The name and the tensor, from a grid of scales."""
    if dialect is compressed_tensors:
        return "weight_scale", scale.reshape(1) if weights == "tensor" else scale
    if weights != "block":
        return "weight_scale", scale.squeeze()
    if dialect is modelopt:
        return "weight_scale", scale[:, None, :, None]
    return "weight_scale_inv" if dialect is fp8 else "weight_scale", scale


def quantize_matrix(weight, weights, dtype, generator):
    """The codes, their grid of scales, and what they stand for. Scales differ widely, so that a wrong one shows."""
    height, width = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": (BLOCK, BLOCK)}[weights]
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
    headroom = 1 if dtype == torch.float8_e4m3fnuz else 1 + 3 * torch.rand(largest.shape, generator=generator)
    scale = largest * headroom / torch.finfo(dtype).max
    each = scale.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / each).to(dtype)
    return codes, scale, codes.float() * each


def fuse(tensors, suffixes):
    """Joins the parts' tensors with these suffixes, as a checkpoint with qkv_proj and gate_up_proj holds them."""
    tensors = dict(tensors)
    for name in list(tensors):
        for whole, parts in FUSED.items():
            if parts[0] in name and name.endswith(suffixes):
                pieces = [torch.atleast_1d(tensors.pop(name.replace(parts[0], part))) for part in parts]
                tensors[name.replace(parts[0], whole)] = torch.cat(pieces)
    return tensors


def split(model, tensors):
    """Undoes `fuse` for weights, by the sizes in `model`."""
    tensors = dict(tensors)
    for name in list(tensors):
        for whole, parts in FUSED.items():
            if whole in name:
                names = [name.replace(whole, part) for part in parts]
                tensors |= zip(names, tensors.pop(name).split([len(model.tensors[n]) for n in names]), strict=True)
    return tensors


@dataclass
class Quantized:
    stored: TinyModel
    dequantized: TinyModel
    roundings: dict  # of the input of each module that Quire is to give FP8


def input_rounding(inputs, scale):
    if inputs == "group":
        return round_groups
    return lambda x: round_fp8(x, scale if inputs == "static" else None)


def quantize(model, dialect, scheme, *, others=None, ignored=("lm_head",), runs_with=None, fused=None, fnuz=False):
    """`others` has schemes, and `runs_with` the inputs that Quire is to use in place of the declared ones, both by the
    end of a module's name. `fused` is "whole" to fuse matrices before they are quantized, and "parts" for after."""
    schemes = (others or {}) | {"": scheme}
    generator = torch.Generator().manual_seed(1)
    dtype = torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn
    tensors = fuse(model.tensors, ("weight", "bias")) if fused == "whole" else dict(model.tensors)
    dequantized, roundings = {}, {}
    for name, weight in list(tensors.items()):
        module = name.removesuffix(".weight")
        if not module.endswith(("_proj", "lm_head")) or module in ignored:
            continue
        own = next(scheme for end, scheme in schemes.items() if module.endswith(end))
        tensors[name], scale, dequantized[name] = quantize_matrix(weight.float(), own.weights, dtype, generator)
        suffix, scale = stored_scale(dialect, own.weights, scale)
        tensors[f"{module}.{suffix}"] = scale

        parent, _, short = module.rpartition(".")
        group = next((parts for whole, parts in FUSED.items() if short in (whole, *parts)), (short,))
        ranges = [INPUT_RANGES.get(part, 9.0) for part in FUSED.get(short, (short,))]
        if own.inputs == "static":
            tensors[f"{module}.input_scale"] = torch.tensor(max(ranges) / 448)
        inputs = next((kind for end, kind in (runs_with or {}).items() if module.endswith(end)), own.inputs)
        if inputs:
            shared = torch.tensor(max(INPUT_RANGES.get(part, 9.0) for part in group) / 448)
            roundings |= {f"{parent}.{part}": input_rounding(inputs, shared) for part in FUSED.get(short, (short,))}
    if fused == "parts":
        tensors = fuse(tensors, ("weight", "bias", "_scale"))
    stored = TinyModel(model.config | {"quantization_config": dialect(schemes, list(ignored))}, tensors)
    return Quantized(stored, model.changed(tensors=split(model, dequantized)), roundings)
