"""The rule: our logprobs may be twice as far from FP32 transformers as BF16 transformers' are."""

import contextlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from parity import fp8

ALLOWED_RATIO = 2.0
TOP_LOGPROBS = 10


@dataclass
class Answer:
    """What the server said about one sequence."""

    tokens: list[int]  # The prompt, then what was generated.
    prompt_length: int
    logprobs: list[dict[int, float]]  # Entry i is the distribution of token i + 1, in part.

    @classmethod
    def from_choice(cls, choice: dict, prompt: list[int]):
        """From a completion that was asked for with `request_fields`."""
        nothing, *scored = choice["prompt_logprobs"]
        assert nothing is None
        logprobs = [{int(id): entry["logprob"] for id, entry in row.items()} for row in scored]
        for row in choice["logprobs"]["top_logprobs"]:
            logprobs.append({int(k.removeprefix("token_id:")): value for k, value in row.items()})
        tokens = prompt + choice["token_ids"]
        for token, row in zip(tokens[1:], logprobs, strict=True):
            assert token in row and len(row) >= TOP_LOGPROBS
        return cls(tokens, len(prompt), logprobs)


def request_fields() -> dict:
    return {
        "logprobs": TOP_LOGPROBS,
        "prompt_logprobs": TOP_LOGPROBS,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "ignore_eos": True,
    }


class QuantisedProducts(TorchFunctionMode):
    """Rounds the inputs of the quantised matrices, and multiplies by their exact weights."""

    def __init__(self, model, rounded_weights, roundings):
        super().__init__()
        self.exact = {}
        for name, weight in model.named_parameters():
            if name in roundings:
                matrices = (w.view(-1, *w.shape[-2:]) for w in (rounded_weights[name], weight))
                self.exact |= {
                    r.data_ptr(): (w, roundings[name]) for r, w in zip(*matrices, strict=True)
                }
        self.products = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear and args[1].data_ptr() in self.exact:
            self.products += 1
            weight, rounding = self.exact[args[1].data_ptr()]
            bias = args[2].float() if len(args) > 2 and args[2] is not None else None
            return F.linear(rounding(args[0]), weight, bias).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


def batches(answers):
    """Sequences of like length share a pass. Padding on the right changes nothing before it."""
    groups = {}
    for answer in answers:
        groups.setdefault(len(answer.tokens) // 256, []).append(answer)
    return groups.values()


def flatten(rows):
    return [(position, token) for position, row in enumerate(rows) for token in row]


def teacher_forced(model, weights, answers):
    """For each answer, the model's logprobs of the very entries that the server reported."""
    found = {}
    for batch in batches(answers):
        rows = [torch.tensor(answer.tokens[:-1]) for answer in batch]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(model.device)
        inputs = {"input_ids": tokens, "use_cache": False}
        logits = torch.func.functional_call(model, weights, kwargs=inputs).logits
        for answer, own in zip(batch, logits, strict=True):
            positions, ids = zip(*flatten(answer.logprobs), strict=True)
            found[id(answer)] = own.float().log_softmax(-1)[list(positions), list(ids)].cpu()
    return torch.cat([found[id(answer)] for answer in answers])


@dataclass
class Figure:
    name: str
    ours: float
    theirs: float

    @property
    def holds(self) -> bool:
        return self.ours <= ALLOWED_RATIO * self.theirs

    def __str__(self) -> str:
        ratio = self.ours / self.theirs
        return f"{self.name}: {self.ours:.5f} against {self.theirs:.5f} ({ratio:.2f})"


@torch.no_grad()
def compare(
    model, answers: list[Answer], fp8_products: bool = False, roundings=None
) -> list[Figure]:
    """`model` is in FP32. Errors are absolute, over every logprob that was reported.

    `roundings` has a function for each parameter whose input is quantised. `fp8_products` stands
    for those of block FP8.
    """
    if fp8_products:
        names = filter(fp8.QUANTISED.search, dict(model.named_parameters()))
        roundings = dict.fromkeys(names, fp8.round_activations)
    with torch.backends.cudnn.flags(enabled=False):  # Its convolutions default to TF32.
        exact = teacher_forced(model, {}, answers)
        # Not model.bfloat16(): that rounds the RoPE frequencies too, and would loosen the rule.
        rounded = {name: weight.bfloat16() for name, weight in model.named_parameters()}
        mode = (
            QuantisedProducts(model, rounded, roundings) if roundings else contextlib.nullcontext()
        )
        with mode:
            theirs = (teacher_forced(model, rounded, answers) - exact).abs()
    assert not roundings or mode.products > 0
    reported = [value for answer in answers for row in answer.logprobs for value in row.values()]
    ours = (torch.tensor(reported) - exact).abs()

    def figure(name, share, chosen=slice(None)):
        return Figure(name, *(float(errors[chosen].quantile(share)) for errors in (ours, theirs)))

    figures = [figure("median", 0.5), figure("99th percentile", 0.99)]
    # The longest prompt has most of the rows, and must not hide a fault in decoding or in another.
    parts = {}
    entries = ((a, position) for a in answers for position, _ in flatten(a.logprobs))
    for index, (answer, position) in enumerate(entries):
        kind = "decoding after" if position >= answer.prompt_length else "prompt of"
        parts.setdefault(f"median, {kind} {answer.prompt_length}", []).append(index)
    one_row = TOP_LOGPROBS + 1  # Too few for a median.
    return figures + [
        figure(name, 0.5, part) for name, part in parts.items() if len(part) > one_row
    ]


def assert_parity(figures: list[Figure]):
    report = "\n".join(map(str, figures))
    print(report)
    assert all(figure.holds for figure in figures), report
