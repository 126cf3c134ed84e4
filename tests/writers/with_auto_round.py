"""auto-round's checkpoints, without tuning. A scheme is an export format, then +sym or +asym."""

import shutil

from auto_round import AutoRound
from common import Job, Weights, main
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast


def write(scheme: str, job: Job) -> Weights:
    export, symmetry = scheme.split("+")
    unused = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    rounder = AutoRound(
        job.model(),
        unused,
        scheme="W4A16",
        group_size=64,
        sym=symmetry == "sym",
        iters=0,
        disable_opt_rtn=True,
        device_map="cpu",
    )
    model, layers = rounder.quantize()  # It leaves in each weight what its codes stand for.
    quantised = [name for name, layer in layers.items() if layer["bits"] == 4]
    expanded = {f"{name}.weight": model.get_submodule(name).weight.clone() for name in quantised}
    rounder.save_quantized(str(job.folder), format=export)
    # It may save in a folder of its own naming.
    for path in [*job.folder.glob("*/*")]:
        shutil.move(path, job.folder)
    return expanded


main(write)
