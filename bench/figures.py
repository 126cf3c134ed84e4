"""Runs the commands behind the GPU's tables in docs/performance.md, and prints their figures.

CONFIGS holds the models' published config.json files, under the names below. Weights are random.
The sections `schemas` and `chat` also need --tokenizer, and `kernels` needs op_bench beside the
binary and a PyTorch with CUDA. `startup` writes 33 GiB to the temporary folder.
"""

import argparse
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

BENCH = Path(__file__).resolve().parent
MOE, DENSE, SMALL = "qwen3.6-35b-a3b-fp8", "qwen3.6-27b-fp8", "qwen3.5-0.8b"
DEEPSEEK = "deepseek-v4.1-flash"
DRAFTERS = (
    (MOE, "mtp", None, 3),
    (MOE, "eagle3", "qwen3.5-35b-a3b-eagle3", 3),
    (MOE, "dflash", "qwen3.6-35b-a3b-dflash2", 7),
    (DENSE, "dflash", "qwen3.8-27b-dflash2", 7),
)
# For compressed-tensors: the type, bits, strategy and group of the weights.
FORMATS = {
    "fp8-channel": ("float", 8, "channel", None),
    "int8": ("int", 8, "channel", None),
    "int4": ("int", 4, "group", 128),
    "nvfp4": ("float", 4, "tensor_group", 16),
    "mxfp4": ("float", 4, "group", 32),
}
# The agents' figures are counts, so a small model will do. Its cache holds nearly as many tokens
# as the whole model's on an H100.
AGENT_MODEL = {
    "num_hidden_layers": 8,
    "layer_types": 2 * [*3 * ["linear_attention"], "full_attention"],
    "num_experts": 16,
    "vocab_size": 4096,
}
AGENT_BLOCKS = 28_000
# What plait bench says of its own method, at length, and its log.
BOILERPLATE = re.compile(r"^\d\d:\d\d:\d\d .*\n|^Prompts are random(.|\n)*", re.MULTILINE)

Command = list[str]


class Commands:
    """A public method for each section."""

    def __init__(self, plait: str, configs: Path, work: Path, tokenizer: str | None) -> None:
        self._plait, self._configs, self._work, self._tokenizer = plait, configs, work, tokenizer

    def _folder(self, name: str, weights: str = "") -> str:
        config = json.loads((self._configs / f"{name}.json").read_text())
        if weights:
            config["quantization_config"] = requantised(config["quantization_config"], weights)
        folder = self._work / (f"{name}-as-{weights}" if weights else name)
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        return str(folder)

    def _bench(self, name: str, workloads: str, *flags: object, weights: str = "") -> Command:
        model = [self._folder(name, weights), "--load-format", "dummy", *map(str, flags)]
        return [self._plait, "bench", *model, *each(workloads)]

    def _server(self, name: str, *flags: object, text: bool = False) -> Command:
        if text and not self._tokenizer:
            sys.exit("The sections schemas and chat need --tokenizer. Pass it, or name the others.")
        flags += ("--tokenizer", self._tokenizer) if text else ("--skip-tokenizer-init",)
        model = [self._folder(name), "--load-format", "dummy", *map(str, flags)]
        return ["--", self._plait, "serve", *model]

    def _ops(self, *cases: str) -> Command:
        return [str(Path(self._plait).parent / "op_bench"), *cases]

    def headline(self) -> Iterator[Command]:
        yield self._bench(MOE, "1:1024:256 32:512:256 256:512:256 1:8192:1")
        yield self._bench(DENSE, "1:1024:256 1:8192:1 32:64:16")
        yield self._bench(SMALL, "1:1024:256 32:512:256 256:512:256")

    def shapes(self) -> Iterator[Command]:
        yield self._bench(MOE, " ".join(f"{n}:512:128" for n in (2, 4, 8, 16, 64, 128)))
        yield self._bench(MOE, "1:32768:128 1:131072:256")
        yield self._bench(MOE, "1:1024:256 32:512:256 1:8192:1", "--portable-kernels")
        for tokens in (4096, 16384, 32768):
            yield self._bench(MOE, "64:512:1", "--max-num-batched-tokens", tokens)

    def speculation(self) -> Iterator[Command]:
        for target, method, drafter, drafts in DRAFTERS:
            settings = {"method": method, "num_speculative_tokens": drafts, "adaptive": False}
            if drafter:
                settings["model"] = self._folder(drafter)
            yield self._bench(target, "1:1024:128", "--speculative-config", json.dumps(settings))
        for method in ("mtp", "ngram"):
            yield self._bench(MOE, "1:1024:256", "--speculative-config.method", method)
        yield self._bench(MOE, "256:512:256", "--speculative-config.method", "mtp")

    def prefixes(self) -> Iterator[Command]:
        yield self._bench(MOE, "resume mixed")
        yield self._bench(MOE, "32:512:256 1:8192:1", "--no-enable-prefix-caching")
        small = ("--hf-overrides", json.dumps({"text_config": AGENT_MODEL}))
        yield self._bench(MOE, "agent", *small, "--num-gpu-blocks-override", AGENT_BLOCKS)

    def chat(self) -> Iterator[Command]:
        server = self._server(MOE, "--enable-prompt-tokens-details", text=True)
        yield [*script("long_chat.py"), *server]

    def formats(self) -> Iterator[Command]:
        for weights in ("", *FORMATS):
            yield self._bench(MOE, "1:1024:128 32:512:48 1:8192:1", weights=weights)

    def cache(self) -> Iterator[Command]:
        yield self._bench(MOE, "1:131072:256", "--kv-cache-dtype", "fp8")

    def http(self) -> Iterator[Command]:
        yield [*client("1:1024:256 32:512:256 256:512:256 1:8192:1", 3), *self._server(MOE)]

    def schemas(self) -> Iterator[Command]:
        one, some, many = "1:1024:256", "32:512:128", "256:512:48"
        workloads = f"{one} {one}:1 {some} {some}:1 {some}:32 {many} {many}:1 {many}:256"
        yield [*client(workloads, 3), *self._server(MOE, text=True)]

    def startup(self) -> Iterator[Command]:
        folder = self._work / "checkpoint"
        shutil.copytree(self._folder(MOE), folder)
        yield script("random_checkpoint.py", str(folder))
        server = ["--", self._plait, "serve", str(folder), "--skip-tokenizer-init"]
        yield [*client("1:1024:256", 1), *server]

    def kernels(self) -> Iterator[Command]:
        yield self._ops("linear/35B", "attention/35B", "gated_delta/35B")
        yield script("torch_ops.py", "linear/35B", "attention/35B")

    def profile(self) -> Iterator[Command]:
        yield self._bench(MOE, "32:512:32 1:8192:1", "--profile")
        yield self._bench(MOE, "1:1024:32 32:512:32", "--profile", weights="int4")
        mtp = json.dumps({"method": "mtp", "num_speculative_tokens": 3, "adaptive": False})
        yield self._bench(MOE, "1:1024:32", "--profile", "--speculative-config", mtp)

    def deepseek(self) -> Iterator[Command]:
        layers = ("--config", BENCH / "deepseek_slice.yaml")
        rank = ("--config", BENCH / "deepseek_rank.yaml")
        dspark = json.dumps({"method": "dspark", "adaptive": False})
        yield self._bench(DEEPSEEK, "1:8192:128 32:512:32", *layers, "--profile")
        yield self._bench(DEEPSEEK, "1:8192:128", *layers, "--speculative-config", dspark)
        yield self._bench(DEEPSEEK, "1:8192:128 32:512:32", *rank)
        yield [*client("1:8192:256 1:1000000:256", 1), *self._server(DEEPSEEK, *layers)]


def script(name: str, *arguments: str) -> Command:
    return [sys.executable, str(BENCH / name), *arguments]


def client(workloads: str, runs: int) -> Command:
    return script("serving.py", "--runs", str(runs), *each(workloads))


def each(workloads: str) -> list[str]:
    return [word for workload in workloads.split() for word in ("--workload", workload)]


def requantised(blocks: dict[str, Any], name: str) -> dict[str, Any]:
    """The modules that a block FP8 config quantises, in another format."""
    kind, bits, strategy, size = FORMATS[name]
    weights = {"type": kind, "num_bits": bits, "strategy": strategy, "group_size": size}
    inputs = {"type": kind, "num_bits": 8, "strategy": "token", "dynamic": True}
    group = {
        "targets": ["Linear"],
        "weights": weights,
        "input_activations": inputs if bits == 8 else None,
    }
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": group},
        "ignore": blocks["modules_to_not_convert"],
    }


def main() -> None:
    sections = [name for name in vars(Commands) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, metavar="CONFIGS", help=f"with {MOE}.json and so on")
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(sections)}. Default: all")
    parser.add_argument("--plait", default="build/plait", help="the binary")
    parser.add_argument("--tokenizer", help="a folder with a tokenizer and a chat template")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(sections):
        parser.error(f"there is no section {min(unknown)}; they are {', '.join(sections)}")

    failures = 0
    with tempfile.TemporaryDirectory() as work:
        commands = Commands(args.plait, args.configs, Path(work), args.tokenizer)
        try:
            chosen = [c for name in args.sections or sections for c in getattr(commands, name)()]
        except FileNotFoundError as error:
            sys.exit(f"{error.filename} is missing. Put that model's config.json there.")
        for command in chosen:
            print("$", shlex.join(command), flush=True)
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            print(BOILERPLATE.sub("", result.stdout), flush=True)
            if result.returncode != 0:
                print(result.stderr, file=sys.stderr, flush=True)
                failures += 1
    sys.exit(f"{failures} commands failed." if failures else 0)


if __name__ == "__main__":
    main()
