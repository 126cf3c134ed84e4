"""What the drafters in PyTorch share, and the one that is a whole model.

They keep no state between rounds. Each round is computed from the finished sequence, so a cache
that Plait repairs wrongly after a rejection has no counterpart here.
"""

import contextlib
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from parity.drafters_probe import Run


@dataclass
class Trace:
    """What a drafter may read of the target's pass over one sequence."""

    tokens: torch.Tensor
    residuals: list[torch.Tensor]  # After each layer.
    output: torch.Tensor  # After the final norm.
    embed: nn.Module

    @classmethod
    def of(cls, target, tokens):
        decoder, residuals = target.get_decoder(), []
        with contextlib.ExitStack() as hooks:
            for layer in decoder.layers:
                hooks.enter_context(
                    layer.register_forward_hook(lambda _, __, out: residuals.append(out[0]))
                )
            output = decoder(input_ids=tokens[None], use_cache=False).last_hidden_state[0]
        return cls(tokens, residuals, output, decoder.embed_tokens)


class Drafter(nn.Module):
    def forward(self, trace: Trace, run: Run):
        """The head's input for each of the run's drafts, given the drafts before it."""
        raise NotImplementedError

    def head(self, target):
        return target.lm_head.weight

    def target_ids(self, columns):
        """The tokens that columns of the logits stand for."""
        return columns

    def bias(self, outputs, run: Run):
        """What is added to each logit before a draft is drawn."""
        return torch.zeros_like(run.logits)


class DraftModel(Drafter):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, trace, run):
        rounds = zip(run.anchors, run.drafts, strict=True)
        texts = [torch.cat([trace.tokens[: anchor + 1], drafts[:-1]]) for anchor, drafts in rounds]
        tokens = pad_sequence(texts, batch_first=True)
        outputs = self.model.get_decoder()(input_ids=tokens, use_cache=False).last_hidden_state
        return outputs.take_along_dim(run.positions[..., None] - 1, 1)

    def head(self, target):
        return self.model.lm_head.weight
