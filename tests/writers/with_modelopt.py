"""NVIDIA ModelOpt's checkpoints. A scheme is one of its configs, less _CFG."""

import modelopt.torch.quantization as mtq
import torch
from common import Job, Weights, main
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.quant_utils import from_quantized_weight
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file


def expand(tensors: Weights, name: str) -> torch.Tensor:
    weight, scale = tensors[name], tensors[f"{name}_scale"]
    if weight.dtype != torch.uint8:
        kind = "fp8" if scale.numel() == 1 else "int8_wo"  # Which is any type by rows.
        return from_quantized_weight(weight, scale, kind, torch.float32)
    rows, cols = weight.shape
    packed = NVFP4QTensor(torch.Size([rows, 2 * cols]), torch.float32, weight)
    scales = {"scale": scale, "double_scale": tensors[f"{name}_scale_2"]}
    return packed.dequantize(torch.float32, block_sizes={-1: 16}, **scales)


def write(scheme: str, job: Job) -> Weights:
    config = getattr(mtq, f"{scheme}_CFG")
    model = mtq.quantize(job.model(), config, lambda model: model(input_ids=job.samples()))
    export_hf_checkpoint(model, export_dir=job.folder)
    tensors = load_file(job.folder / "model.safetensors")
    return {name: expand(tensors, name) for name in tensors if f"{name}_scale" in tensors}


main(write)
