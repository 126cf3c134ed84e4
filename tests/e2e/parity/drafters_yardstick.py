"""The rule of yardstick.py, for a drafter's logits and for the tokens that it draws from them.

Plait drafts from an INT8 copy of the head. Both judges multiply by that copy's weights, and the
BF16 one also rounds the head's input as Plait does.
"""

import contextlib
import copy

import numpy as np
import torch

from parity import fp8
from parity.drafters import Trace
from parity.drafters_probe import Run
from parity.yardstick import Figure, QuantisedProducts

# Eight ulps of an FP32 score under 32, for its few sums and two logarithms.
SCORE_ROUNDING = 8 * 2.0**-19


def round_rows_to_int8(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-10) / 127
    return (x.float() / scale).round() * scale


def gumbel_noise(key: int, positions, tokens):
    """As ops/sample.h defines it, for every pair of a position and a token."""

    def mix(x):
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return x ^ (x >> np.uint64(31))

    def bits(keys, indices):
        return mix(
            mix(keys) + (indices + 1).numpy().astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        )

    drawn = bits(bits(np.array([key], np.uint64), positions[..., None]), tokens)
    return torch.from_numpy(-np.log(-np.log(((drawn >> np.uint64(41)) + 0.5) * 2.0**-23)))


@contextlib.contextmanager
def in_bf16(model, fp8_products: bool):
    """A copy with BF16 parameters. RoPE's frequencies are buffers, and stay exact."""
    rounded = copy.deepcopy(model)
    for weight in rounded.parameters():
        weight.data = weight.data.bfloat16()
    weights = dict(rounded.named_parameters())
    roundings = dict.fromkeys(filter(fp8.QUANTISED.search, weights), fp8.round_activations)
    with QuantisedProducts(model, weights, roundings) if fp8_products else contextlib.nullcontext():
        yield rounded


class Judge:
    """Holds the target's passes over some runs, against which drafters can then be compared."""

    def __init__(self, target, runs: list[Run], temperature: float, fp8_products: bool):
        self.target, self.runs = target, runs
        self.temperature, self.fp8_products = temperature, fp8_products
        self.exact_traces = [Trace.of(target, run.tokens) for run in runs]
        with in_bf16(target, fp8_products) as rounded:
            self.rounded_traces = [Trace.of(rounded, run.tokens) for run in runs]

    def scores(self, drafter, traces, head, rounding):
        """The logits and the bias of every draft, as [drafts, vocabulary] each."""
        logits, biases = [], []
        for trace, run in zip(traces, self.runs, strict=True):
            outputs = drafter(trace, run)
            logits.append(rounding(outputs[run.drafted]) @ head.T)
            biases.append(drafter.bias(outputs, run)[run.drafted])
        return torch.cat(logits), torch.cat(biases)

    def each_draft(self, value):
        return torch.cat([value(run)[run.drafted] for run in self.runs])

    def parts(self):
        """Sets of drafts in which the others must not hide a fault."""
        depths = self.each_draft(lambda run: run.positions - run.anchors[:, None])
        prompts = self.each_draft(lambda run: torch.full_like(run.drafts, run.prompt_length))
        yield from ((f"draft {depth}", depths == depth) for depth in depths.unique().tolist())
        yield from ((f"prompt of {size}", prompts == size) for size in prompts.unique().tolist())

    def shortfall(self, drafter, scores):
        """The most by which a draft's score, with its noise, is under the best of its row."""
        tokens = drafter.target_ids(torch.arange(scores.shape[1]))
        if self.temperature > 0:
            noise = self.each_draft(lambda run: gumbel_noise(run.key, run.positions, tokens))
            scores = scores + self.temperature * noise
        others = tokens != self.each_draft(lambda run: run.drafts)[:, None]
        return float((scores.amax(1) - scores.masked_fill(others, -torch.inf).amax(1)).max())

    def compare(self, drafter) -> list[Figure]:
        """`drafter` is in FP32. Errors are absolute, over every logit of every draft."""
        head = round_rows_to_int8(drafter.head(self.target))
        exact, exact_bias = self.scores(drafter, self.exact_traces, head, lambda x: x)
        with in_bf16(drafter, self.fp8_products) as rounded:
            logits, bias = self.scores(rounded, self.rounded_traces, head, round_rows_to_int8)
        reported = self.each_draft(lambda run: run.logits)
        errors = [(reported - exact).abs().numpy(), (logits - exact).abs().numpy()]

        def figure(name, share, chosen=slice(None)):
            return Figure(name, *(float(np.quantile(error[chosen], share)) for error in errors))

        # Drafts are drawn from Plait's own logits, so only the bias of two tokens can be in doubt.
        doubt = float((bias - exact_bias)[exact_bias.isfinite()].abs().max())
        doubt += SCORE_ROUNDING * max(1, self.temperature)
        return [
            figure("median", 0.5),
            figure("99th percentile", 0.99),
            *(figure(f"median, {name}", 0.5, chosen.numpy()) for name, chosen in self.parts()),
            Figure("worst draw", self.shortfall(drafter, reported + exact_bias), doubt),
        ]
