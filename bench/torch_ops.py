"""Times PyTorch (cuDNN, FlashAttention, cuBLAS) on the shapes of op_bench, in the same way.

Attention here is the softmax alone, over a dense cache of equal lengths: op_bench's also
normalises, rotates, stores and gates. FP8 products get activations that are already quantised.
"""

import argparse
import functools
import math
import statistics
from collections.abc import Callable, Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention

COLD_BYTES = 256e6
MAX_COPIES = 256
MIN_LAUNCHES = 16
REPEATS = 7

# Heads, KV heads, head_dim.
ATTENTION_MODELS = {
    "35B": (16, 2, 256),
    "27B": (24, 4, 256),
    "0.8B": (8, 2, 256),
    "32x128": (32, 8, 128),
}
# Sequences, tokens.
ATTENTION_WORK = {
    "decode": [(1, 1152), (1, 16384), (1, 131072), (32, 640), (256, 640)],
    "prompt": [(1, 1024), (16, 512), (1, 8192)],
}
ATTENTION_KERNELS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}

# Outputs, inputs.
MATRICES = {
    "35B/delta_in": (12288, 2048),
    "35B/attention_in": (9216, 2048),
    "35B/out": (2048, 4096),
    "35B/head": (248320, 2048),
    "27B/delta_in": (16384, 5120),
    "27B/out": (5120, 6144),
    "27B/gate_up": (34816, 5120),
    "27B/down": (5120, 17408),
    "0.8B/gate_up": (7168, 1024),
    "0.8B/down": (1024, 3584),
}
MATRIX_ROWS = (1, 32, 256, 8192)

Launch = Callable[[int], object]
# A launch, its copies, and the bytes and FLOP of one launch.
Work = tuple[Launch, int, float, float]


def cold_copies(size_bytes: float) -> int:
    return min(math.ceil(COLD_BYTES / size_bytes), MAX_COPIES)


def random(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").uniform_(-1, 1)


def attention(
    model: tuple[int, int, int], prompt: bool, seqs: int, tokens: int, kernel: SDPBackend
) -> Work:
    heads, kv_heads, dim = model
    rows = tokens if prompt else 1
    size_bytes = 4 * seqs * dim * (kv_heads * tokens + heads * rows)
    flops = 4 * seqs * rows * heads * dim * ((tokens + 1) / 2 if prompt else tokens)
    copies = cold_copies(size_bytes)
    q = random(seqs, heads, rows, dim)
    cache = random(copies, 2, seqs, kv_heads, tokens, dim)

    def launch(copy: int) -> torch.Tensor:
        with sdpa_kernel(kernel):
            return scaled_dot_product_attention(q, *cache[copy], is_causal=prompt, enable_gqa=True)

    return launch, copies, size_bytes, flops


def product(outputs: int, inputs: int, rows: int, fp8: bool) -> Work:
    dtype = torch.float8_e4m3fn if fp8 else torch.bfloat16
    size_bytes = (outputs + rows) * inputs * dtype.itemsize + 2 * rows * outputs
    copies = cold_copies(size_bytes)
    x = random(rows, inputs).to(dtype)
    weights = random(copies, outputs, inputs).to(dtype)
    one = torch.ones((), device="cuda")

    def launch(copy: int) -> torch.Tensor:
        if fp8:  # One scale for the whole matrix: cuBLAS at its fastest.
            return torch._scaled_mm(x, weights[copy].t(), one, one, out_dtype=torch.bfloat16)
        return linear(x, weights[copy])

    return launch, copies, size_bytes, 2 * rows * outputs * inputs


def cases() -> Iterator[tuple[str, Callable[[], Work]]]:
    for model_name, model in ATTENTION_MODELS.items():
        for phase, loads in ATTENTION_WORK.items():
            for seqs, tokens in loads:
                for kernel_name, kernel in ATTENTION_KERNELS.items():
                    yield (
                        f"attention/{model_name}/{phase}/{seqs}x{tokens}/{kernel_name}",
                        functools.partial(
                            attention, model, phase == "prompt", seqs, tokens, kernel
                        ),
                    )
    for name, (outputs, inputs) in MATRICES.items():
        is_head = name.endswith("head")  # It is BF16, and sees only the rows that are sampled.
        for rows in MATRIX_ROWS[:-1] if is_head else MATRIX_ROWS:
            fp8 = not is_head and not name.startswith("0.8B")
            yield (
                f"linear/{name}/{'fp8' if fp8 else 'bf16'}/{rows}",
                functools.partial(product, outputs, inputs, rows, fp8),
            )


def median_seconds(launch: Launch, copies: int) -> float:
    launch(0)  # Plans and loads kernels, outside the capture.
    launches = math.ceil(MIN_LAUNCHES / copies) * copies
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for i in range(launches):
            launch(i % copies)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    times_ms: list[float] = [marks[i].elapsed_time(marks[i + 1]) for i in range(REPEATS)]
    return statistics.median(times_ms) * 1e-3 / launches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="*", help="time only the cases whose names contain one")
    filters = parser.parse_args().text
    chosen = [case for case in cases() if not filters or any(f in case[0] for f in filters)]
    if not chosen:
        parser.error("no case has such a name")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU and a CUDA build of PyTorch")

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for name, make in chosen:
        launch, copies, size_bytes, flops = make()
        try:
            seconds = median_seconds(launch, copies)
        except RuntimeError as error:  # Not every kernel takes every shape.
            print(f"{name:56} {str(error).splitlines()[0]}", flush=True)
            continue
        print(
            f"{name:56} {seconds * 1e6:10.2f} us {size_bytes / seconds * 1e-9:8.0f} GB/s"
            f" {flops / seconds * 1e-12:8.1f} TFLOP/s",
            flush=True,
        )


if __name__ == "__main__":
    main()
