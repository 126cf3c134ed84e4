"""What the tests of speculation share: its flag, its counters and pairs of random models."""

import json
import os
import re
from pathlib import Path

import tiny
from parity import drafters_checkpoints
from parity.drafters_cases import Pair


def speculate(method, drafts=3, **keys):
    """Flags for always that many drafts, so that no test depends on timing."""
    config = {"method": method, "num_speculative_tokens": drafts, "adaptive": False} | keys
    return "--speculative-config", json.dumps(config, default=os.fspath)


def assert_names(refusal, words):
    """In the error alone, since times and paths could supply a number."""
    message = re.sub(r"/\S+", "", refusal.partition(" error ")[2])
    assert all(word in message for word in words), refusal


def speculates(server):
    with server.open("GET", "/metrics") as response:
        return b"vllm:spec_decode" in response.read()


def rounds(server):
    return server.metric("vllm:spec_decode_num_drafts_total")


def drafted(server):
    return server.metric("vllm:spec_decode_num_draft_tokens_total")


def accepted(server, position=None):
    """Drafts accepted so far: all, or those at one position of their round, counted from 0."""
    if position is None:
        return server.metric("vllm:spec_decode_num_accepted_tokens_total")
    name = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
    return server.metric(name, f'position="{position}"')


def write_pair(pair: Pair, folder: Path) -> tuple[Path, dict]:
    """The target's folder, which has a tokenizer, and the keys that name its drafter."""
    tokenizer = tiny.train_tokenizer(size=pair.target.settings["vocab_size"])
    target = tiny.write_folder(folder / "target", tokenizer)
    drafters_checkpoints.write(pair, folder)
    return target, {"model": folder / "drafter"} if pair.drafter else {}
