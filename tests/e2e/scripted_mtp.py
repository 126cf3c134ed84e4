"""The model of scripted.py as a hybrid, with an MTP head that knows the script."""

import json
from pathlib import Path

import scripted
import tiny
import torch
from parity import checkpoints
from parity.cases import Case
from parity.drafters_chained import Mtp
from safetensors.torch import load_file, save_file


def write(folder: Path, pieces: list[str]) -> Path:
    scripted.write(folder, pieces)
    config = json.loads((folder / "config.json").read_text()) | tiny.HYBRID
    (folder / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))
    model = checkpoints.make_model(Case(config["architectures"][0], config), "cpu")

    # At zero, a layer adds nothing and a zero-centred norm has no weight.
    shapes = [*model.named_parameters(), *Mtp(model).named_parameters(prefix="mtp")]
    weights = {name: torch.zeros_like(weight) for name, weight in shapes}
    script = load_file(folder / "model.safetensors")
    weights |= {name: script[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    weights["mtp.fc.weight"].fill_diagonal_(1)  # The embedding alone, as in the target.
    save_file({name: x.bfloat16() for name, x in weights.items()}, folder / "model.safetensors")
    return folder
