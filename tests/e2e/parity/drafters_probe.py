"""Runs `draft_probe`, which reports each round of drafting with the drafter's logits."""

import json
import os
import subprocess
from dataclasses import dataclass

import torch
from torch.nn.utils.rnn import pad_sequence

TIMEOUT_S = 900  # A bound on a hang.


@dataclass
class Run:
    """One prompt. Tensors over drafts are [rounds, drafts, ...], padded where not `drafted`."""

    tokens: torch.Tensor  # The prompt, then what was generated.
    prompt_length: int
    cached_tokens: int
    key: int
    anchors: torch.Tensor  # Each round's position of the last token that is certain.
    drafts: torch.Tensor
    drafted: torch.Tensor
    logits: torch.Tensor

    @classmethod
    def from_report(cls, report: dict, prompt: list[int]):
        rounds = [round for round in report["rounds"] if round["drafts"]]

        def padded(rows):
            return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)

        return cls(
            tokens=torch.tensor(prompt + report["tokens"]),
            prompt_length=len(prompt),
            cached_tokens=report["cached_tokens"],
            key=report["key"],
            anchors=torch.tensor([round["anchor"] for round in rounds]),
            drafts=padded(round["drafts"] for round in rounds),
            drafted=padded([True] * len(round["drafts"]) for round in rounds),
            logits=padded(round["logits"] for round in rounds).float(),
        )

    @property
    def positions(self):
        """Where each draft would stand."""
        return self.anchors[:, None] + 1 + torch.arange(self.drafts.shape[1])

    @property
    def accepted(self):
        """Each round's number of leading drafts that the target went on to generate."""
        truth = torch.cat([self.tokens, torch.full((self.drafts.shape[1],), -1)])[self.positions]
        return ((self.drafts == truth) & self.drafted).cumprod(1).sum(1)


def probe(plait, request: dict) -> list[Run]:
    result = subprocess.run(
        [plait.binary.with_name("draft_probe")],
        input=json.dumps(request | {"device": plait.device}, default=os.fspath),
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    pairs = zip(json.loads(result.stdout), request["prompts"], strict=True)
    return [Run.from_report(*pair) for pair in pairs]
