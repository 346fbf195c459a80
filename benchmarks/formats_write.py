#!/usr/bin/env python3
"""Writes checkpoints with one quantizer's own library, and records how far that library's run is from float32.

Run it in an environment that has the library. formats.py then measures Quire on the same folder.
"""

import argparse
import copy
import dataclasses
import json
import shutil
import sys
import traceback
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import persuasion
import torch
from accuracy import MODELS, locate
from accuracy_reference import BLOCK, DEVICE, Reference, load_pretrained, read_windows, round_groups
from accuracy_runs import measure
from formats import ORIGINAL, RECORD, TEXT, WINDOW, Record
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


@dataclasses.dataclass
class Job:
    original: Path
    calibration: list[list[int]]
    out: Path

    def model(self) -> nn.Module:
        return load_16_bits(self.original)

    def batches(self) -> list[dict[str, Tensor]]:
        return [{"input_ids": torch.tensor([window], device=DEVICE)} for window in self.calibration]


def load_16_bits(folder: Path) -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(DEVICE).eval()


def linear_through_float32(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The arithmetic of a bfloat16 product, several times faster on a CPU that has no instructions for one."""
    assert input.dtype == weight.dtype
    product = input.float() @ weight.float().T
    return (product if bias is None else product + bias).to(input.dtype)


def as_fnuz(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The same weights as an MI300 holds them: halved, under twice the scale."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.dtype == torch.float8_e4m3fn:
            result[name] = (tensor.float() / 2).to(torch.float8_e4m3fnuz)
        elif name.endswith("_scale"):
            result[name] = tensor * 2
    return result


@cache
def pad_partial_groups() -> None:
    """compressed-tensors cannot round an input that ends in a partial group. Zeros fill it and change no scale."""
    from compressed_tensors.quantization.lifecycle import forward

    whole_groups = forward.forward_quantize

    def padded(module: nn.Module, value: Tensor, base_name: str, args: Any) -> Tensor:
        if args.strategy != "group":
            return whole_groups(module, value, base_name, args)
        width = value.shape[-1]
        return whole_groups(module, nn.functional.pad(value, (0, -width % BLOCK)), base_name, args)[..., :width]

    forward.forward_quantize = padded


# Each of these writes `job.out`, and returns the quantized model as its library runs it.


def llm_compressor(job: Job, scheme: str, kv: bool = False) -> nn.Module:
    from llmcompressor.modifiers.quantization import QuantizationModifier

    pad_partial_groups()
    cache_scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False} if kv else None
    if scheme == "weights":  # has no preset
        group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
        recipe = QuantizationModifier(config_groups={"group_0": group}, ignore=["lm_head"])
    else:
        recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"], kv_cache_scheme=cache_scheme)
    return run_recipe(job, recipe, calibrate=scheme == "FP8")


def llm_compressor_integers(job: Job, weights: dict[str, Any], inputs: dict[str, Any] | None = None) -> nn.Module:
    from llmcompressor.modifiers.quantization import QuantizationModifier

    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    recipe = QuantizationModifier(config_groups={"group_0": group}, ignore=["lm_head"])
    return run_recipe(job, recipe, calibrate=inputs is not None and not inputs["dynamic"])


def run_recipe(job: Job, recipe: Any, calibrate: bool) -> nn.Module:
    from llmcompressor import oneshot

    model = job.model()
    data = {"dataset": DataLoader(job.batches(), batch_size=None), "pipeline": "basic"} if calibrate else {}
    oneshot(model=model, processor=AutoTokenizer.from_pretrained(job.original), recipe=recipe, **data)
    model.save_pretrained(job.out, save_compressed=True)
    model = load_16_bits(job.out)
    model(job.batches()[0]["input_ids"][:, :1])  # the first call unpacks the weights
    return model


def auto_round(job: Job, export: str, **options: Any) -> nn.Module:
    """Rounds to nearest. The model that it exports stands for the export, which needs another library to load."""
    from auto_round import AutoRound

    quantizer = AutoRound(str(job.original), iters=0, disable_opt_rtn=True, device_map=DEVICE, **options)
    simulated = copy.deepcopy(quantizer.quantize()[0]).to(DEVICE)
    quantizer.save_quantized(str(job.out), format=export)
    return simulated


def gptq_model(job: Job, **options: Any) -> nn.Module:
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    model = GPTQModel.load(str(job.original), QuantizeConfig(act_group_aware=False, offload_to_disk=False, **options))
    model.quantize([{"input_ids": window, "attention_mask": [1] * len(window)} for window in job.calibration])
    model.save(str(job.out))
    return GPTQModel.load(str(job.out), backend=BACKEND.TORCH, device=DEVICE, dtype=torch.bfloat16).model


def model_optimizer(job: Job, preset: str, kv: bool = False) -> nn.Module:
    """The library cannot read its export back, so the model that it exports stands for it."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config = copy.deepcopy(getattr(mtq, preset))
    if kv:
        config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    model = mtq.quantize(job.model(), config, lambda model: [model.model(**batch) for batch in job.batches()])
    simulated = copy.deepcopy(model)
    export_hf_checkpoint(model, export_dir=job.out)
    return simulated


def quark(job: Job, scheme: str, export: str = "quark", **options: str) -> nn.Module:
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors

    quantizer = ModelQuantizer(LLMTemplate.get("llama").get_config(scheme=scheme, **options))
    model = quantizer.freeze(quantizer.quantize_model(job.model(), DataLoader(job.batches(), batch_size=None)))
    export_safetensors(model, job.out, custom_mode=export)
    return model


def quark_fnuz(job: Job) -> nn.Module:
    """Quark writes no e4m3fnuz, so its export is converted."""
    model = quark(job, "fp8")
    file = job.out / "model.safetensors"
    save_file(as_fnuz(load_file(file)), file, {"format": "pt"})
    return model


def fine_grained(job: Job) -> nn.Module:
    """Transformers quantizes whole blocks only, and multiplies them on a GPU only. So matrices are padded with zeros
    for it, and the run is its dequantized weights with inputs rounded here."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config = AutoConfig.from_pretrained(job.original)
    config.quantization_config = FineGrainedFP8Config(modules_to_not_convert=["lm_head"])
    config.save_pretrained(job.out)
    quantizer = FineGrainedFP8HfQuantizer(config.quantization_config)
    model = job.model().requires_grad_(False)
    tensors = load_file(job.original / "model.safetensors")
    for name, module in model.model.named_modules(prefix="model"):
        if not isinstance(module, nn.Linear):
            continue
        rows, cols = module.weight.shape
        padded = nn.functional.pad(module.weight, (0, -cols % BLOCK, 0, -rows % BLOCK))
        stored = Fp8Quantize(quantizer).convert({f"{name}.weight": padded})
        weight, scales = stored[f"{name}.weight"], stored[f"{name}.weight_scale_inv"]
        tensors |= stored | {f"{name}.weight": weight[:rows, :cols].contiguous()}
        module.weight.copy_(Fp8Dequantize(quantizer)._dequantize_one(weight, scales)[:rows, :cols])
        module.register_forward_pre_hook(lambda _, inputs: round_groups(inputs[0]))
    save_file(tensors, job.out / "model.safetensors", {"format": "pt"})
    return model


INT8_CHANNEL = {"num_bits": 8, "strategy": "channel"}
INT8_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
INT8_STATIC = {"num_bits": 8, "strategy": "tensor", "dynamic": False}
ZEROS = {"symmetric": False}

# By the library's package. A name that ends in -kv is run with an FP8 cache.
FORMATS: dict[str, dict[str, Callable[[Job], nn.Module]]] = {
    "llmcompressor": {
        "compressed-tensor": partial(llm_compressor, scheme="FP8"),
        "compressed-tensor-kv": partial(llm_compressor, scheme="FP8", kv=True),
        "compressed-channel": partial(llm_compressor, scheme="FP8_DYNAMIC"),
        "compressed-weights": partial(llm_compressor, scheme="weights"),
        "compressed-block": partial(llm_compressor, scheme="FP8_BLOCK"),
        "compressed-w4a16": partial(llm_compressor_integers, weights={"num_bits": 4, "group_size": 64}),
        "compressed-w4a16-zeros": partial(llm_compressor_integers, weights={"num_bits": 4, "group_size": 32} | ZEROS),
        "compressed-w8a16": partial(llm_compressor_integers, weights=INT8_CHANNEL),
        "compressed-w8a8-token": partial(llm_compressor_integers, weights=INT8_CHANNEL, inputs=INT8_TOKEN),
        "compressed-w8a8-token-zeros": partial(
            llm_compressor_integers, weights=INT8_CHANNEL, inputs=INT8_TOKEN | ZEROS
        ),
        "compressed-w8a8-static-zeros": partial(
            llm_compressor_integers, weights=INT8_CHANNEL, inputs=INT8_STATIC | ZEROS
        ),
    },
    "auto-round": {
        "gptq": partial(auto_round, export="auto_gptq", scheme="W4A16", group_size=64),
        "awq": partial(auto_round, export="auto_awq", scheme="W4A16", group_size=32, sym=False),
        "gptq-128": partial(auto_round, export="auto_gptq", scheme="W4A16", group_size=128),
        "awq-128": partial(auto_round, export="auto_awq", scheme="W4A16", group_size=128, sym=False),
    },
    "gptqmodel": {"gptq-order-zeros": partial(gptq_model, bits=4, group_size=64, desc_act=True, sym=False)},
    "nvidia-modelopt": {
        "modelopt-tensor-kv": partial(model_optimizer, preset="FP8_DEFAULT_CFG", kv=True),
        "modelopt-channel": partial(model_optimizer, preset="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
        "modelopt-block-weights": partial(model_optimizer, preset="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    },
    "amd-quark": {
        "quark-tensor-kv": partial(quark, scheme="fp8", kv_cache_scheme="fp8", attention_scheme="fp8"),
        "quark-channel": partial(quark, scheme="ptpc_fp8"),
        "quark-fnuz": quark_fnuz,
        # This export stores scales for the cache, but takes its rounding out of the model.
        "fp8-tensor": partial(quark, scheme="fp8", kv_cache_scheme="fp8", export="fp8"),
    },
    "transformers": {"fp8-block": fine_grained},
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=FORMATS)
    parser.add_argument("folder", type=Path, help="gets the original, the text and a folder for each format")
    parser.add_argument("--only", nargs="+", help="formats (all of the library's)")
    parser.add_argument(
        "--model", default=MODELS[0], help="if the folder has none; for FP8, a Llama in one file (%(default)s)"
    )
    parser.add_argument("--max-tokens", type=int, default=2 * WINDOW, help="(%(default)s)")
    args = parser.parse_args()
    formats = FORMATS[args.library]
    if unknown := set(args.only or []) - set(formats):
        parser.error(f"{args.library} writes {', '.join(formats)}, not {', '.join(unknown)}")

    if DEVICE == "cpu":
        nn.functional.linear = linear_through_float32
    original, text = args.folder / ORIGINAL, args.folder / TEXT
    if not original.exists():
        shutil.copytree(locate(args.model), original)
        shutil.copy(persuasion.text_file(), text)
    windows = read_windows(original, text, WINDOW, args.max_tokens)
    calibration = read_windows(original, text, WINDOW, (len(windows) + 1) * WINDOW)[-1:]  # past the scored text
    reference = Reference(load_pretrained(original), windows)

    def write(name: str) -> None:
        out = args.folder / name
        shutil.rmtree(out, ignore_errors=True)
        own = Reference(formats[name](Job(original, calibration, out)), windows)
        own.hidden, own.head = own.hidden.float(), own.head.float()
        for file in original.glob("tokenizer*"):
            shutil.copy(file, out)
        flags = ["--kv-cache-dtype", "fp8"] if name.endswith("-kv") else []
        record = Record(f"{args.library} {version(args.library)}", measure(reference, own).kl, args.max_tokens, flags)
        (out / RECORD).write_text(json.dumps(dataclasses.asdict(record)))
        print(f"{name}: KL {record.kl:.6f}", flush=True)

    status = 0
    for name in args.only or formats:
        try:
            write(name)
        except Exception:
            traceback.print_exc()
            print(f"{name}: FAILED", flush=True)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
