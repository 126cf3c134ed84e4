"""Builds and runs the targets of tests/fuzz under libFuzzer. Started by fuzz.sh.

A program is the ordinary fuzz_test without its tests, and with the sources that its target is about
compiled again by clang, with sanitizers. Flags and libraries are read from the ordinary build.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
OUT = ROOT / "build-fuzz"
CORE = Path(sys.prefix)

# Which sources below src/ are instrumented for each target.
CONFIGS = r"checkpoint/(\w+_config|settings|quantization|module_patterns|writers/)"
TOKENIZER = r"text/(tokenizer/|utf8)"
TARGETS = {
    "safetensors": r"checkpoint/(safetensors|mapped_file)|base/(file|path|stand_ins)",
    "layouts": r"checkpoint/(safetensors|layouts/|stored_|tensor_|conversion|weight_rows)",
    "model_config": CONFIGS,
    "quantization": CONFIGS,
    "generation_config": CONFIGS,
    "drafter_config": CONFIGS,
    "tokenizer_file": TOKENIZER,
    "tokenizer_text": TOKENIZER,
    "template": r"text/(template/(?!chat_template|from_json)|utf8)",
    "answer": r"text/parsers/",
    "tools_preamble": r"text/(deepseek/tools_preamble|template/print|utf8)",
    "request": r"server/(?!http/|metrics)|sampling/|text/(deepseek/|template/chat)|base/json",
    "trace": r"trace/(reading/|replay/script)|ops/step",
}

TOOLCHAIN = [f"--sysroot={CORE}/x86_64-conda-linux-gnu/sysroot", f"--gcc-toolchain={CORE}"]
CHECKS = ["-fsanitize=address,undefined,fuzzer", "-fno-sanitize-recover=all"]
COMPILE = ["-O1", "-gline-tables-only", "-w", "-D_GLIBCXX_ASSERTIONS"]


def compile_source(entry: dict[str, str], clang: Path, cache: Path) -> Path:
    source = Path(entry["file"])
    target = OUT / "objects" / source.relative_to(ROOT).with_suffix(".o")
    target.parent.mkdir(parents=True, exist_ok=True)
    words = shlex.split(entry["command"])
    flags = words[1 : words.index("-o")]
    ccache = [str(CORE / "bin/ccache"), f"cache_dir={cache}", f"base_dir={ROOT}", "hash_dir=false"]
    command = [*ccache, str(clang), *flags, *TOOLCHAIN, *CHECKS, *COMPILE]
    subprocess.run([*command, "-o", target, "-c", source], cwd=entry["directory"], check=True)
    return target


def ordinary_inputs() -> list[str]:
    """What fuzz_test is linked from, short of its tests."""
    ninja = [str(CORE / "bin/ninja"), "-C", str(BUILD), "-t", "commands", "-s", "fuzz_test"]
    words = shlex.split(subprocess.check_output(ninja, text=True))
    wanted = re.compile(r"\.(o|a|so[.\d]*)$|^-l|^-pthread$|^-Wl,-rpath")
    return [
        word
        for word in words
        if wanted.search(word) and "_test.cc" not in word and "gtest" not in word
    ]


def build(name: str, args: argparse.Namespace) -> Path:
    clang = args.clang / "bin/clang++-21"
    pattern = re.compile(f"{re.escape(str(ROOT))}/src/({TARGETS[name]})")
    database = json.loads((BUILD / "compile_commands.json").read_text())
    entries = [entry for entry in database if pattern.match(entry["file"])]
    with ThreadPoolExecutor(args.jobs) as pool:
        objects = list(pool.map(lambda e: compile_source(e, clang, args.cache), entries))
    program = OUT / name / "fuzzer"
    program.parent.mkdir(exist_ok=True)
    # The instrumented objects come first, so the libraries' own copies are never taken.
    linker = f"--ld-path={CORE}/bin/x86_64-conda-linux-gnu-ld"
    command = [clang, *TOOLCHAIN, *CHECKS, linker, "-o", program, *objects, *ordinary_inputs()]
    subprocess.run(command, cwd=BUILD, check=True)
    return program


def run(name: str, program: Path, args: argparse.Namespace) -> bool:
    """Goes on from the corpus of earlier runs. An input that finds a fault is kept beside it."""
    corpus = program.parent / "corpus"
    corpus.mkdir(exist_ok=True)
    command = ["nice", "-n", "5", str(program), f"--target={name}", "-timeout=30"]
    log = program.parent / "log.txt"
    with tempfile.TemporaryDirectory() as scratch, log.open("w") as output:
        symbolizer = args.clang / "bin/llvm-symbolizer-21"
        env = os.environ | {"TMPDIR": scratch, "ASAN_SYMBOLIZER_PATH": str(symbolizer)}
        env["UBSAN_OPTIONS"] = "print_stacktrace=1"
        # A JSON object ends in an empty member, which clang gives room and GCC does not.
        env["ASAN_OPTIONS"] = "new_delete_type_mismatch=0"
        if args.replay:
            return subprocess.run([*command, args.replay], env=env).returncode == 0
        command += [f"--seeds={corpus}", f"-artifact_prefix={program.parent}/", "-max_len=8192"]
        command += [
            "-len_control=50",
            "-print_funcs=0",
            f"-max_total_time={args.seconds}",
            str(corpus),
        ]
        before = os.times()
        passed = subprocess.run(command, env=env, stderr=output).returncode == 0
    cpu_s = sum(os.times()[2:4]) - sum(before[2:4])
    lines = log.read_text(errors="replace").splitlines()
    outcome = lines[-1] if passed else f"a fault; see {log}"
    print(f"{name}: {outcome} ({cpu_s:.0f} s of CPU)", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(prog="fuzz.sh")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("-j", dest="jobs", type=int, default=os.cpu_count(), help="for compiling")
    parser.add_argument("--seconds", type=int, default=120, help="for each target; 0 only builds")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run this one input")
    parser.add_argument("--clang", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--cache", type=Path, required=True, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.targets) - set(TARGETS):
        parser.error(f"there is no target {unknown.pop()}; choose from {', '.join(TARGETS)}")

    failed = []
    try:
        subprocess.run([ROOT / "scripts/build.sh", "-j", str(args.jobs), "fuzz_test"], check=True)
        for name in args.targets or TARGETS:
            program = build(name, args)
            if args.seconds > 0 and not run(name, program, args):
                failed.append(name)
    except subprocess.CalledProcessError:
        sys.exit("The build failed.")
    if failed:
        sys.exit(f"Faults in: {', '.join(failed)}")


if __name__ == "__main__":
    main()
