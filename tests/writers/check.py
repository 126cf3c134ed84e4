"""Quantises a trained model and a tiny hybrid MoE with the real writers, and checks Plait on both.

Each checkpoint must pass the parity rule against its weights as the writer expands them, with BF16
activations and, where it quantises them, with its own. Prints the trained model's perplexities.
"""

import argparse
import math
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from downloads import download_real_model
from launcher import Launcher
from parity import checkpoints, fp8, quantised
from parity.cases import Case
from parity.quantised import Static
from parity.quantised_cases import FP8_TOKENS, INT8_TOKENS, MOE
from parity.yardstick import Answer, compare, request_fields
from safetensors.torch import load_file, save_file

HERE = Path(__file__).resolve().parent
WINDOWS, WINDOW = 8, 512  # Spread evenly over the text.
SCORED = 256  # Tokens at the start of each.
SAMPLES, SAMPLE = 4, 128  # Of calibration.
# Windows and tokens that are held against transformers. In a MoE, rounding now and then changes a
# token's experts, and a 99th percentile needs enough tokens not to hang on one or two of those.
JUDGED = {"real": (1, 128), "moe": (3, WINDOW)}


@dataclass(frozen=True)
class Recipe:
    writer: str  # Has a with_WRITER.py, unless it is "plait".
    scheme: str
    inputs: Callable[[torch.Tensor], torch.Tensor] | Static | None = None

    @property
    def name(self) -> str:
        return f"{self.writer}-{self.scheme}"


RECIPES = [
    Recipe("plait", "bf16"),
    Recipe("plait", "fp8"),
    Recipe("plait", "int8"),
    Recipe("llm_compressor", "FP8_BLOCK", fp8.round_activations),
    Recipe("llm_compressor", "FP8_DYNAMIC", FP8_TOKENS),
    Recipe("llm_compressor", "FP8", Static(False)),
    Recipe("llm_compressor", "W8A8", INT8_TOKENS),
    Recipe("llm_compressor", "W8A8-asymmetric", Static(True, asymmetric=True)),
    Recipe("llm_compressor", "W8A16"),
    Recipe("llm_compressor", "W4A16"),
    Recipe("llm_compressor", "W4A16_ASYM"),
    Recipe("llm_compressor", "NVFP4"),
    Recipe("llm_compressor", "MXFP4A16"),
    Recipe("quark", "w8a8", INT8_TOKENS),
    Recipe("quark", "int8", Static(True)),
    Recipe("quark", "ptpc_fp8", FP8_TOKENS),
    Recipe("quark", "fp8", Static(False)),
    Recipe("quark", "mxfp4"),
    Recipe("modelopt", "FP8_DEFAULT", Static(False)),
    Recipe("modelopt", "FP8_PER_CHANNEL_PER_TOKEN", FP8_TOKENS),
    Recipe("modelopt", "W4A16_NVFP4"),
    Recipe("auto_round", "auto_round+sym"),
    Recipe("auto_round", "auto_round:gptqmodel+asym"),
    Recipe("auto_round", "auto_gptq+asym"),
    Recipe("auto_round", "auto_awq+asym"),
    Recipe("gptqmodel", "gptq+sym"),
    Recipe("gptqmodel", "gptq_v2+asym"),
]


def prepare(model: str, work: Path) -> tuple[Path, torch.Tensor]:
    """The BF16 model's folder, and windows of tokens that calibration does not see."""
    source = work / model
    if model == "real":
        if not source.exists():
            source.symlink_to(download_real_model())
        # English that comes with the pinned Python: its language reference.
        text = "\n".join(topics[name] for name in sorted(topics))
        tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(source).encode(text))
    else:
        case = Case("Qwen3_5MoeForConditionalGeneration", MOE.settings)
        if not source.exists():
            checkpoints.write(case, source)
        generator = torch.Generator().manual_seed(1)
        tokens = torch.randint(case.settings["vocab_size"], (64 * WINDOW,), generator=generator)
    windows = tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)
    step = len(windows) // WINDOWS
    samples = windows[1::step][:SAMPLES, :SAMPLE]
    save_file({"tokens": samples.contiguous()}, work / f"{model}.calibration")
    return source, windows[::step][:WINDOWS]


def stored_tensors(folder: Path) -> dict[str, torch.Tensor]:
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def expanded_model(source: Path, stored: dict[str, torch.Tensor], expanded: Path) -> Any:
    weights = load_file(expanded)
    modules = {name.removesuffix(".weight") for name in weights}
    weights |= {name: t for name, t in stored.items() if name.rpartition(".")[0] not in modules}
    config = transformers.AutoConfig.from_pretrained(source)
    model, report = getattr(transformers, config.architectures[0]).from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=torch.float32,
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model.eval().requires_grad_(False)


def roundings_of(model: Any, stored: dict[str, torch.Tensor], inputs: Any) -> dict[str, Any]:
    """Experts share one static range, which covers each one's own."""
    roundings = {}
    for name, weight in model.named_parameters():
        is_matrix = weight.dim() == 2 or ".experts." in name
        modules = list(quantised.matrices(name, weight)) if is_matrix else []
        if not modules or f"{modules[0]}.weight_scale" not in stored:
            continue
        roundings[name] = inputs
        if isinstance(inputs, Static):
            scales = torch.tensor([float(stored[f"{m}.input_scale"]) for m in modules])
            zeros = torch.tensor([float(stored.get(f"{m}.input_zero_point", 0)) for m in modules])
            low, high = (scales * (-128 - zeros)).min(), (scales * (127 - zeros)).max()
            scale = (high - low) / 255
            roundings[name] = partial(inputs.round, scale, (-128 - low / scale).round())
    return roundings


def perplexity(server: Any, windows: torch.Tensor) -> float:
    request = {"prompt": windows.tolist(), "max_tokens": 1, "prompt_logprobs": 0}
    choices = server.post("/v1/completions", request)["choices"]
    logprobs = [
        row[str(token)]["logprob"]
        for choice, window in zip(choices, windows.tolist(), strict=True)
        for row, token in zip(choice["prompt_logprobs"][1:], window[1:], strict=True)
    ]
    return math.exp(-sum(logprobs) / len(logprobs))


def check(
    plait: Launcher, recipe: Recipe, source: Path, windows: torch.Tensor, scored: bool
) -> bool:
    """Prints a line for each way of running the checkpoint."""
    folder = Path(f"{source}-{recipe.name}")
    runs: list[tuple[list[str], dict[str, Any]]] = [([], {})]
    model = None
    if recipe.writer == "plait":  # tests/e2e judges these.
        folder = source
        runs = [([] if recipe.scheme == "bf16" else ["--quantization", recipe.scheme], {})]
    elif not Path(f"{folder}.expanded").exists():
        print(f"{folder.name}: FAILED to write; see {recipe.writer}.log in {folder.parent}")
        return False
    else:
        stored = stored_tensors(folder)
        model = expanded_model(source, stored, Path(f"{folder}.expanded"))
        if recipe.inputs:
            runs = [([], roundings_of(model, stored, recipe.inputs))]
            runs.append((["--activation-dtype", "bfloat16"], {}))

    passed = True
    count, length = JUDGED[source.name]
    prompts = windows[:count, :length].tolist()
    request = {"prompt": prompts, "max_tokens": 8, "temperature": 0} | request_fields()
    for flags, roundings in runs:
        sizes = ("--max-num-seqs", 2, "--max-model-len", 2 * WINDOW)
        with plait.serve(folder, "--skip-tokenizer-init", *sizes, *flags) as server:
            choices = server.post("/v1/completions", request)["choices"]
            line = re.findall(r"Format +(.*?): \S", server.log())[-1:]
            line += re.findall(r"Loaded +(\S+ \w+)", server.log())
            if scored and "--activation-dtype" not in flags:
                line.append(f"perplexity {perplexity(server, windows[:, :SCORED]):.2f}")
        if model is not None:
            answers = [Answer.from_choice(*pair) for pair in zip(choices, prompts, strict=True)]
            figures = compare(model, answers, roundings=roundings)
            holds = all(figure.holds for figure in figures)
            worst = max(figures, key=lambda figure: figure.ours / figure.theirs)
            line.append(f"{'parity holds' if holds else 'parity FAILED'}, at worst {worst}")
            passed &= holds
        print(f"{source.name}-{recipe.name}: {'; '.join(line)}", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(prog="check_writers.sh", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of names such as moe-quark-w8a8")
    parser.add_argument("--plait", default=HERE.parents[1] / "build/plait")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--work", type=Path, required=True, help="keeps the checkpoints")
    parser.add_argument("--gptqmodel-python", required=True, help=argparse.SUPPRESS)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    args.work.mkdir(parents=True, exist_ok=True)

    jobs = [
        (model, recipe)
        for model in ("moe", "real")
        for recipe in RECIPES
        if re.search(args.pattern, f"{model}-{recipe.name}")
        and (model, recipe.writer) != ("moe", "gptqmodel")  # It insists on a tokenizer.
    ]
    if not jobs:
        parser.error(f"no name matches {args.pattern}")
    prepared = {model: prepare(model, args.work.resolve()) for model in dict(jobs)}
    # A process for each writer, because they patch transformers.
    arguments: dict[str, list[str]] = {}
    for model, recipe in jobs:
        source = prepared[model][0]
        folder = f"{source}-{recipe.name}"
        if recipe.writer != "plait" and not Path(f"{folder}.expanded").exists():
            arguments.setdefault(recipe.writer, []).extend([recipe.scheme, str(source), folder])
    for writer, own in arguments.items():
        with (args.work / f"{writer}.log").open("w") as log:
            python = args.gptqmodel_python if writer == "gptqmodel" else sys.executable
            command = [python, str(HERE / f"with_{writer}.py"), *own]
            subprocess.run(command, stdout=log, stderr=log, cwd=args.work, check=False)

    plait = Launcher(args.plait, args.device)
    failures = 0
    for model, recipe in jobs:
        try:
            failures += not check(plait, recipe, *prepared[model], scored=model == "real")
        except AssertionError as error:  # Plait refused it.
            print(f"{model}-{recipe.name}: FAILED: {error}", flush=True)
            failures += 1
    sys.exit(f"{failures} of {len(jobs)} failed" if failures else 0)


main()
