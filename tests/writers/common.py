"""What the scripts that drive each writer share."""

import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

# Routers, and the vision tower that Plait skips.
LEFT_ALONE = ["lm_head", "*visual*", "*mlp.gate", "*shared_expert_gate"]

Weights = dict[str, torch.Tensor]


@dataclass
class Job:
    source: Path  # A BF16 model, beside its calibration.safetensors.
    folder: Path  # Where the quantised one goes.

    def model(self) -> Any:
        config = transformers.AutoConfig.from_pretrained(self.source)
        model_class = getattr(transformers, config.architectures[0])
        return model_class.from_pretrained(self.source, dtype=torch.bfloat16)

    def samples(self) -> torch.Tensor:
        return load_file(self.source.parent / f"{self.source.name}.calibration")["tokens"]


def main(write: Callable[[str, Job], Weights]) -> None:
    """Arguments come in threes: a scheme, a source and a folder.

    `write` saves a checkpoint, and returns the quantised weights as the writer's own code expands
    them. So nothing of ours says what the files mean.
    """
    for scheme, source, folder in zip(*(sys.argv[i::3] for i in (1, 2, 3)), strict=True):
        torch.manual_seed(0)
        try:
            expanded = write(scheme, Job(Path(source), Path(folder)))
            assert expanded, "nothing was quantised"
        except Exception:  # The other schemes still run, and the check reports this one.
            traceback.print_exc()
            continue
        weights = {name: w.detach().float().contiguous().clone() for name, w in expanded.items()}
        save_file(weights, f"{folder}.expanded")
