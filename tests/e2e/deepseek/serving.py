"""What the tests share: devices, flags and requests."""

import json
import random

import pytest
from parity.yardstick import Answer, request_fields

TEXT = "/v1/completions"
UNROUNDED = ("--kv-cache-dtype", "bfloat16")
FP32 = ("--device", "reference", "--dtype", "float32")
PLAIN = "--no-speculation"
UNCACHED = "--no-enable-prefix-caching"
FAST_DEVICES = ("cpu", "cuda", "portable")
DEVICES = ("reference", *FAST_DEVICES)


def on(plait, device: str):
    """The flags for one of DEVICES."""
    if device in ("reference", "cpu"):
        return "--device", device
    if plait.device != "cuda":
        pytest.skip("needs --device cuda")
    return ("--portable-kernels",) if device == "portable" else ()


def overriding(**settings):
    return "--hf-overrides", json.dumps({"text_config": settings})


def ids(key, count: int, tokens=333) -> list[int]:
    """By default, within every shape's vocabulary."""
    return random.Random(key).choices(range(tokens), k=count)


def ask(server, prompts: list[list[int]], generated: int, temperature=1) -> list[Answer]:
    request = {"prompt": prompts, "max_tokens": generated, "temperature": temperature, "seed": 1}
    choices = server.post(TEXT, request | request_fields())["choices"]
    assert [len(choice["token_ids"]) for choice in choices] == [generated] * len(prompts)
    return [Answer.from_choice(*pair) for pair in zip(choices, prompts, strict=True)]
