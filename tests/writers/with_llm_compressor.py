"""compressed-tensors checkpoints. A scheme is one of its presets, or of those below."""

from typing import Any

import torch
from common import LEFT_ALONE, Job, Weights, main
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast


def scheme_of(name: str) -> Any:
    preset, _, variant = name.partition("-")
    scheme = preset_name_to_scheme(preset, ["Linear"]).model_dump()
    if preset.startswith("W4"):
        scheme["weights"]["group_size"] = 64  # The real model's width is no multiple of 128.
    if preset == "W8A16":
        scheme["weights"] |= {"strategy": "channel", "group_size": None}
    if variant == "asymmetric":
        static = {"strategy": "tensor", "dynamic": False, "symmetric": False}
        scheme["input_activations"] = {"num_bits": 8, "type": "int"} | static
    return scheme


def expand(module: Any) -> torch.Tensor:
    grid = {
        "scale": module.weight_scale,
        "zero_point": getattr(module, "weight_zero_point", None),
        "args": module.quantization_scheme.weights,
        "global_scale": getattr(module, "weight_global_scale", None),
    }
    codes = quantize(module.weight, **grid)
    return dequantize(codes.float(), **grid | {"scale": grid["scale"].float()}, dtype=torch.float32)


def write(scheme: str, job: Job) -> Weights:
    model = job.model()
    ignore = ["re:" + glob.replace("*", ".*") + "$" for glob in LEFT_ALONE]
    recipe = QuantizationModifier(config_groups={"group_0": scheme_of(scheme)}, ignore=ignore)
    samples = job.samples()
    data = {"input_ids": samples.tolist(), "attention_mask": torch.ones_like(samples).tolist()}
    calibration = {
        "dataset": Dataset.from_dict(data),
        "num_calibration_samples": len(samples),
        "pipeline": "basic",
    }
    static = scheme in ("FP8", "NVFP4", "W8A8-asymmetric")
    unused = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    oneshot(model=model, recipe=recipe, processor=unused, **calibration if static else {})
    quantised = {n: m for n, m in model.named_modules() if hasattr(m, "weight_scale")}
    expanded = {f"{name}.weight": expand(module) for name, module in quantised.items()}
    model.save_pretrained(job.folder, save_compressed=True)
    return expanded


main(write)
