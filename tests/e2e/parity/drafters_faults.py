"""Mistakes that an implementation of a drafter could make.

Each is planted in the drafter in PyTorch, which a correct Plait must then disagree with.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from parity.drafters import Drafter
from parity.drafters_cases import WINDOW
from parity.faults import swap_first_two

MTP = "mtp-dense-tied-vision"
EAGLE3 = "eagle3-default-layers"
MIXED = "dflash-sliding-then-full"


@dataclass(frozen=True)
class Fault:
    pair: str
    plant: Callable[[Drafter], object]


def rewrite(pair, name, change):
    def plant(drafter):
        weight = drafter.state_dict()[name]
        weight.copy_(change(weight.clone()))

    return Fault(pair, plant)


def assign(pair, path, value):
    module, _, name = path.rpartition(".")
    return Fault(pair, lambda drafter: setattr(drafter.get_submodule(module), name, value))


def misread(pair, field, change):
    """`change(trace, run)` gives what the drafter takes for that field of the trace."""

    def hook(_, inputs):
        trace, run = inputs
        return replace(trace, **{field: change(trace, run)}), run

    return Fault(pair, lambda drafter: drafter.register_forward_pre_hook(hook))


def first_token_generated_lost(trace, run):
    return trace.tokens.index_fill(0, torch.tensor(run.prompt_length), 0)


FAULTS = {
    "mtp: halves of fc exchanged": rewrite(MTP, "fc.weight", lambda w: w.roll(len(w), 1)),
    "mtp: state from before the final norm": misread(MTP, "output", lambda t, _: t.residuals[-1]),
    "mtp: tokens not shifted": misread(MTP, "tokens", lambda t, _: t.tokens.roll(1)),
    "mtp: two experts exchanged": rewrite(
        "mtp-moe-one-by-one", "layers.0.mlp.experts.down_proj", swap_first_two
    ),
    "eagle3: one layer off by one": assign(EAGLE3, "taps", [1, 3, 5]),
    "eagle3: normed state carried on": assign(EAGLE3, "norm_output", True),
    "eagle3: normed residual": assign(EAGLE3, "norm_before_residual", True),
    "eagle3: d2t ignored": rewrite(EAGLE3, "d2t", torch.zeros_like),
    "eagle3: own embedding ignored": assign(
        "eagle3-output-ids-own-embedding", "embed_tokens", None
    ),
    "eagle3: one fc_norm without its weight": rewrite(
        "eagle3-input-ids-normed", "fc_norm.2.weight", torch.ones_like
    ),
    "dflash: window one too long": assign(MIXED, "layers.0.window", WINDOW + 1),
    "dflash: sliding layer bidirectional": assign(MIXED, "layers.0.causal", False),
    "dflash: full layer causal": assign(MIXED, "layers.1.causal", True),
    "dflash: context norm without its weight": rewrite(
        MIXED, "hidden_norm.weight", torch.ones_like
    ),
    "dflash2: taps reversed": rewrite(
        "dflash2", "layers.1.mlp_conv.base_kernel", lambda kernel: kernel.flip(1)
    ),
    "dflash2: fixed kernel": rewrite(
        "dflash2", "layers.1.attention_conv.kernel_projection.weight", torch.zeros_like
    ),
    "dflash2: no selector": rewrite(
        "dflash2", "candidate_selector.hidden_projection.weight", torch.zeros_like
    ),
    "dflash2: one candidate too few": assign("dflash2-greedy", "candidate_selector.top_k", 15),
    "draft model: one token lost": misread(
        "draft-model-hybrid", "tokens", first_token_generated_lost
    ),
}
