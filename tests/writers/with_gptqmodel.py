"""GPTQModel's checkpoints, by GPTQ itself. A scheme is its format, then +sym or +asym.

GPTQ is slow on a CPU, so it gets only the first two layers, and the perplexity says little.
"""

import os

from common import Job, Weights, main
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig


def write(scheme: str, job: Job) -> Weights:
    layout, symmetry = scheme.split("+")
    config = QuantizeConfig(
        bits=4,
        group_size=64,
        sym=symmetry == "sym",
        format=layout,
        dynamic={r"-:.*layers\.([2-9]|\d\d)\.": {}},
        device="cpu",
        offload_to_disk=False,
    )
    model = GPTQModel.load(str(job.source), config)
    rows = job.samples().tolist()
    samples = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows]
    model.quantize(samples, backend=BACKEND.TORCH)
    model.save(str(job.folder))

    saved = GPTQModel.load(str(job.folder), device="cpu", backend=BACKEND.TORCH).model
    quantised = {n: m for n, m in saved.named_modules() if hasattr(m, "qweight")}
    for module in quantised.values():
        module.scales = module.scales.float()
    return {f"{name}.weight": module.dequantize_weight().T for name, module in quantised.items()}


os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # It needs two, and on two cores takes one.
main(write)
