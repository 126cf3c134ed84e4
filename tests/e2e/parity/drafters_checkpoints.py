"""Random drafters in which every weight matters, stored as the published ones are."""

import copy
import json
from pathlib import Path

from safetensors.torch import load_file, save_file

from parity import checkpoints, fp8
from parity.drafters import DraftModel
from parity.drafters_block import DFlash, DFlash2
from parity.drafters_cases import Pair
from parity.drafters_chained import Eagle3, Mtp


def randomise(drafter, norm_centre=1):
    """Sublayers are as loud as the stream that they add to, and attention is far from flat."""
    for name, weight in drafter.requires_grad_(False).eval().named_parameters():
        if "norm" in name:
            weight.normal_(norm_centre, 0.25)
        elif "base_kernel" in name:
            weight.normal_(0, 0.5)
        elif "codebook" in name:
            weight.normal_(0, 0.4)
        else:
            weight.normal_(0, weight.shape[-1] ** -0.5)
        if "q_norm" in name:
            weight += 1
        elif name.endswith(("q_proj.weight", "lm_head.weight", "mlp.gate.weight")):
            weight *= 2
        elif "kernel_projection" in name:
            weight /= 4
        weight.copy_(weight.bfloat16())
    return drafter


def add_mtp(pair: Pair, target, folder: Path):
    drafter = randomise(Mtp(target), norm_centre=0)
    tensors = load_file(folder / "model.safetensors")
    for name, weight in drafter.named_parameters(prefix="mtp"):
        if pair.target.fp8:
            tensors |= fp8.stored_forms(name, weight.data, pair.target)
        elif weight.dim() == 3 and not pair.stacked_mtp_experts:
            tensors |= fp8.split_experts(name, weight.bfloat16())
        else:
            tensors[name] = weight.bfloat16()
    save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors")
    return drafter


def write_drafter(pair: Pair, target, folder: Path):
    if pair.method == "draft_model":
        return DraftModel(checkpoints.write(pair.drafter, folder))
    architecture, settings = pair.drafter.architecture, copy.deepcopy(pair.drafter.settings)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings | {"architectures": [architecture]}))
    if pair.method == "eagle3":
        drafter = Eagle3(settings, target, pair.own_embedding)
    else:
        drafter = {"DFlashDraftModel": DFlash, "DFlash2DraftModel": DFlash2}[architecture](settings)
    tensors = {
        name.replace("midlayer", pair.layer_name): x.bfloat16() if x.is_floating_point() else x
        for name, x in randomise(drafter).state_dict().items()
    }
    save_file(tensors, folder / "model.safetensors")
    return drafter


def write(pair: Pair, folder: Path):
    """Returns both models in FP32, and the --speculative-config for `folder / "target"`."""
    (folder / "target").mkdir(parents=True, exist_ok=True)
    target = checkpoints.write(pair.target, folder / "target")
    config = {"method": pair.method, "num_speculative_tokens": pair.drafts, "adaptive": False}
    if pair.drafter is None:
        return target, add_mtp(pair, target, folder / "target"), config
    drafter = write_drafter(pair, target, folder / "drafter")
    return target, drafter, config | {"model": str(folder / "drafter")}
