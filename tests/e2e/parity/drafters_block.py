"""DFlash and DFlash2: layers that fill a block of masked positions in one pass."""

import functools

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from parity.drafters import Drafter


class Convolution(nn.Module):
    """Mixes each row of a block with those before it, on both sides of a sublayer."""

    def __init__(self, width, taps, group):
        super().__init__()
        self.group = group
        self.base_kernel = nn.Parameter(torch.empty(2, taps, width))
        self.kernel_projection = nn.Linear(width, 2 * taps * width // group, bias=False)

    def forward(self, sublayer, z):
        """`z` is [blocks, rows, width]."""
        change = self.kernel_projection(z).unflatten(-1, (*self.base_kernel.shape[:2], -1))
        before, after = (self.base_kernel + change.repeat_interleave(self.group, -1)).unbind(2)

        def convolve(kernel, y):
            taps = enumerate(kernel.unbind(2))
            return sum(weight * F.pad(y, (0, 0, back, -back)) for back, weight in taps)

        return convolve(after, sublayer(convolve(before, z)))


class Unconvolved(nn.Module):
    def forward(self, sublayer, z):
        return sublayer(z)


class Selector(nn.Module):
    """Scores each of a row's likeliest tokens by how it follows the token before."""

    def __init__(self, vocabulary, width, rank, top_k):
        super().__init__()
        self.top_k = top_k
        self.predecessor_codebook = nn.Parameter(torch.empty(vocabulary, rank))
        self.successor_codebook = nn.Parameter(torch.empty(vocabulary, rank))
        self.hidden_projection = nn.Linear(width, rank, bias=False)

    def forward(self, outputs, previous, logits):
        query = self.predecessor_codebook[previous] * self.hidden_projection(outputs)
        scores = F.linear(query, self.successor_codebook).float()
        return scores.masked_fill(logits < logits.topk(self.top_k).values[..., -1:], -torch.inf)


class DFlash(Drafter):
    def __init__(self, settings):
        super().__init__()
        config = transformers.Qwen3Config(**settings, attn_implementation="sdpa")
        own, width = settings | settings["dflash_config"], config.hidden_size
        self.mask_token, self.taps = own["mask_token_id"], own["target_layer_ids"]
        self.fc = nn.Linear(len(self.taps) * width, width, bias=False)
        self.hidden_norm, self.norm = (
            qwen3.Qwen3RMSNorm(width, config.rms_norm_eps) for _ in range(2)
        )
        self.rotary = qwen3.Qwen3RotaryEmbedding(config)
        self.layers = nn.ModuleList()
        for index, kind in enumerate(config.layer_types):
            layer, slides = qwen3.Qwen3DecoderLayer(config, index), kind == "sliding_attention"
            layer.window = config.sliding_window if slides else torch.inf
            layer.causal = settings.get("is_causal", own.get("causal", slides))
            layer.attention_conv, layer.mlp_conv = (self.convolution(own) for _ in range(2))
            self.layers.append(layer)

    def convolution(self, settings):
        return Unconvolved()

    def forward(self, trace, run):
        """Attention runs on the context and then all the blocks, and a mask keeps those apart."""
        tapped = torch.cat([trace.residuals[tap] for tap in self.taps], -1)
        context = self.hidden_norm(self.fc(tapped))
        tokens = torch.full((len(run.anchors), 1 + run.drafts.shape[1]), self.mask_token)
        tokens[:, 0] = trace.tokens[run.anchors]

        past = torch.arange(len(context))
        positions = torch.cat([past, torch.cat([run.anchors[:, None], run.positions], 1).flatten()])
        block = torch.arange(len(tokens)).repeat_interleave(tokens.shape[1])
        exists = F.pad(run.drafted, (1, 0), value=True).flatten()
        own = torch.cat([past < run.anchors[block, None], (block == block[:, None]) & exists], 1)
        distance = positions[len(past) :, None] - positions
        angles = self.rotary(context, positions[None])

        def attend(layer, z):
            visible = own & (distance.abs() < layer.window)
            if layer.causal:
                visible &= distance >= 0
            mask = F.pad(
                visible, (0, 0, len(past), 0), value=True
            )  # The context's output is unused.
            rows = torch.cat([context, z.flatten(0, 1)])
            [out], _ = layer.self_attn(rows[None], angles, mask[None, None])
            return out[len(past) :].view_as(z)

        x = trace.embed(tokens)
        for layer in self.layers:
            x = x + layer.attention_conv(functools.partial(attend, layer), layer.input_layernorm(x))
            x = x + layer.mlp_conv(layer.mlp, layer.post_attention_layernorm(x))
        return self.norm(x[:, 1:])


class DFlash2(DFlash):
    def __init__(self, settings):
        super().__init__(settings)
        own = settings | settings["dflash_config"]
        sizes = ("vocab_size", "hidden_size", "selector_rank", "selector_top_k")
        self.candidate_selector = Selector(*(own[size] for size in sizes))

    def convolution(self, settings):
        sizes = ("hidden_size", "conv_kernel_size", "conv_group_size")
        return Convolution(*(settings[size] for size in sizes))

    def bias(self, outputs, run):
        previous = torch.cat([run.tokens[run.anchors, None], run.drafts[:, :-1]], 1)
        return self.candidate_selector(outputs, previous, run.logits)
