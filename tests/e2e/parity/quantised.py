"""Writing a random model in quantised layouts, and rounding activations as those imply."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch.overrides import TorchFunctionMode

from parity import checkpoints, fp8, layouts
from parity.cases import Case


@dataclass(frozen=True)
class Static:
    """One scale for all of a module's inputs."""

    integers: bool
    asymmetric: bool = False
    name: str = "input_scale"

    def grid(self, low, high):
        if self.asymmetric:
            high = 1.5 * high  # Random inputs are symmetric, and their zero point would be 0.
            scale = (high - low) / 255
            return scale, (-128 - low / scale).round()
        return max(-low, high) / (127 if self.integers else fp8.E4M3_MAX), torch.tensor(0)

    def tensors(self, low, high):
        """Modules that share an input still get different scales, as experts' do."""
        scale, zero = self.grid(*(torch.stack([low, high]) * (1 + 0.1 * torch.rand(2))))
        zeros = {"input_zero_point": zero.to(torch.int8)[None]} if self.asymmetric else {}
        return {self.name: scale[None]} | zeros

    def round(self, scale, zero, x):
        codes = layouts.to_eight_bits(x.float() / scale + zero, self.integers)
        return (codes.float() - zero) * scale


@dataclass(frozen=True)
class Modules:
    pattern: str  # Is searched for in a parameter's name, less ".weight".
    layout: Callable
    inputs: Callable | Static | None = None  # How the server rounds them.
    at_load: Callable | None = None  # What the server makes of the stored weight.


@dataclass(frozen=True)
class Quantised:
    case: Case
    declaration: dict[str, Any] | None
    modules: list[Modules]  # The first that matches applies. The rest are BF16.
    formats: set[str]  # What start-up must list, beside BF16.
    flags: tuple[str, ...] = ()
    files: dict[str, Any] = field(default_factory=dict)  # More JSON files.


class InputRanges(TorchFunctionMode):
    """The least and the greatest input of each parameter."""

    def __init__(self, model):
        super().__init__()
        self.names = {w.untyped_storage().data_ptr(): n for n, w in model.named_parameters()}
        self.ranges = {}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear:
            name = self.names[args[1].untyped_storage().data_ptr()]
            low, high = self.ranges.get(name, (0, 0))
            self.ranges[name] = (args[0].min().clamp(max=low), args[0].max().clamp(min=high))
        return func(*args, **(kwargs or {}))


def input_ranges(model, tokens):
    with InputRanges(model) as mode:
        model(input_ids=tokens, use_cache=False)
    return mode.ranges


def matrices(name, weight):
    """A parameter's modules, each with a view of its weight. Experts are stored one by one."""
    if weight.dim() == 2:
        return {name.removesuffix(".weight"): weight}
    return {k.removesuffix(".weight"): v for k, v in fp8.split_experts(name, weight).items()}


def restack(tensors, name, experts):
    """Puts one parameter's experts back in a tensor of each kind, with gate rows before up rows."""
    module, _, kind = name.rpartition(".")
    parts = [f"{part}_proj" for part in kind.removesuffix("_proj").split("_")]
    first = f"{module}.0.{parts[0]}.weight"
    for suffix in [key.removeprefix(first) for key in tensors if key.startswith(first)]:
        keys = [f"{module}.{e}.{part}.weight{suffix}" for e in range(experts) for part in parts]
        rows = torch.cat([tensors.pop(key) for key in keys])
        tensors[name + suffix] = rows.unflatten(0, (experts, -1))


def write(quantised: Quantised, folder: Path):
    """Returns the FP32 model that the server should run, and how it rounds parameters' inputs."""
    case = quantised.case
    model = checkpoints.make_model(case, "cpu")
    static = any(isinstance(modules.inputs, Static) for modules in quantised.modules)
    tokens = torch.randint(case.settings["vocab_size"], (1, 256))
    ranges = input_ranges(model, tokens) if static else {}

    tensors, roundings = {}, {}
    for name, parameter in model.named_parameters():
        matching = (
            m for m in quantised.modules if re.search(m.pattern, name.removesuffix(".weight"))
        )
        if (modules := next(matching, None)) is None:
            tensors[name] = parameter.bfloat16()
            continue
        inputs = modules.inputs
        for module, weight in matrices(name, parameter.data).items():
            stored, expanded = modules.layout(weight)
            if isinstance(inputs, Static):
                stored |= inputs.tensors(*ranges[name])
            tensors |= {f"{module}.{suffix}": tensor for suffix, tensor in stored.items()}
            weight.copy_(modules.at_load(expanded) if modules.at_load else expanded)
        if parameter.dim() == 3 and case.stacked_experts:
            restack(tensors, name, len(parameter))
        if isinstance(inputs, Static):
            roundings[name] = partial(inputs.round, *inputs.grid(*ranges[name]))
        elif inputs:
            roundings[name] = inputs

    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    config = model.config.to_diff_dict() | {"architectures": [case.architecture]}
    config["quantization_config"] = quantised.declaration
    for file, content in ({"config.json": config} | quantised.files).items():
        (folder / file).write_text(json.dumps(content))
    return model, roundings
