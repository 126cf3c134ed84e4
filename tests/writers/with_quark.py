"""AMD Quark's checkpoints. A scheme is one of its own, or w8a8 for INT8 per channel and token."""

from typing import Any

import torch
from common import LEFT_ALONE, Job, Weights, main
from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
from quark.torch.quantization.config.config import Int8PerChannelSpec, QConfig, QLayerConfig
from quark.torch.quantization.nn.modules.quantize_linear import QuantLinear
from quark.torch.utils.llm.model_preparation import preprocess_for_quantization


def scheme_of(name: str) -> Any:
    if name != "w8a8":
        return LLMTemplate._SCHEME_COLLECTION.get_scheme(name).config

    def side(axis: int, dynamic: bool) -> Any:
        spec = Int8PerChannelSpec(ch_axis=axis, is_dynamic=dynamic, symmetric=True)
        return spec.to_quantization_spec()

    return QLayerConfig(weight=side(0, False), input_tensors=side(1, True))


def write(scheme: str, job: Job) -> Weights:
    model = job.model().eval()
    preprocess_for_quantization(model)
    quantizer = ModelQuantizer(QConfig(global_quant_config=scheme_of(scheme), exclude=LEFT_ALONE))
    loader = torch.utils.data.DataLoader(job.samples(), batch_size=1)
    model = quantizer.quantize_model(model, loader)
    with torch.no_grad():
        quantised = {n: m for n, m in model.named_modules() if isinstance(m, QuantLinear)}
        expanded = {f"{n}.weight": m.get_quant_weight(m.weight) for n, m in quantised.items()}
        export_safetensors(quantizer.freeze(model), job.folder, weight_format="real_quantized")
    return expanded


main(write)
