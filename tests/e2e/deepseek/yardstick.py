"""The errors of reported logprobs, and the rule of parity/yardstick.py with the judge in BF16."""

import torch
from parity.yardstick import Answer, Figure

from deepseek import model
from deepseek.weights import Checkpoint, Precision


def errors(answer: Answer, expected) -> list[torch.Tensor]:
    """For each position, the absolute errors of what was reported. `expected` has whole rows."""
    return [
        (torch.tensor(list(row.values())) - truth[list(row)]).abs()
        for row, truth in zip(answer.logprobs, expected, strict=True)
    ]


def logprobs(checkpoint: Checkpoint, answer: Answer, precision: Precision):
    return model.logits(checkpoint, answer.tokens[:-1], precision).log_softmax(-1)


def largest_errors(checkpoint: Checkpoint, answers: list[Answer], rounded: bool):
    """Of each position, against the judge in FP64."""
    exact = Precision(torch.float64, rounded)
    return torch.stack(
        [e.max() for a in answers for e in errors(a, logprobs(checkpoint, a, exact))]
    )


def compare(checkpoint: Checkpoint, answers: list[Answer], rounded: bool, quantiles: dict):
    """A Figure for each named quantile, in prefill and in decoding."""
    found = {"prefill": ([], []), "decoding": ([], [])}
    for answer in answers:
        exact, theirs = (
            logprobs(checkpoint, answer, Precision(rounded=rounded, bf16=bf16))
            for bf16 in (False, True)
        )
        gaps = (theirs - exact).abs()
        for t, (row, error) in enumerate(zip(answer.logprobs, errors(answer, exact), strict=True)):
            own, other = found["prefill" if t < answer.prompt_length else "decoding"]
            own.append(error)
            other.append(gaps[t, list(row)])
    return [
        Figure(f"{name}, {phase}", *(float(torch.cat(side).quantile(at)) for side in sides))
        for phase, sides in found.items()
        for name, at in quantiles.items()
    ]
