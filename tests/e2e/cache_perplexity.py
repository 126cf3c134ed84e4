"""What an FP8 KV cache costs a trained model in perplexity.

Usage: cache_perplexity.py PLAIT FOLDER [FLAG...]
The text is Python's language reference, which comes with the interpreter.
"""

import math
import sys
from pydoc_data.topics import topics

from launcher import Launcher

WINDOWS, WINDOW = 4, 2048


def main() -> None:
    binary, folder, *flags = sys.argv[1:]
    text = "\n".join(topics[name] for name in sorted(topics))
    for dtype in ("bfloat16", "fp8"):
        with Launcher(binary, "auto").serve(folder, "--kv-cache-dtype", dtype, *flags) as server:
            tokens = server.post("/tokenize", {"prompt": text})["tokens"]
            step = len(tokens) // WINDOWS
            total = 0.0
            for window in (tokens[i * step :][:WINDOW] for i in range(WINDOWS)):
                rows = server.complete(window, max_tokens=1, prompt_logprobs=0)["prompt_logprobs"]
                scored = zip(rows[1:], window[1:], strict=True)
                total += sum(row[str(token)]["logprob"] for row, token in scored)
        print(f"{dtype}: {math.exp(-total / (WINDOWS * (WINDOW - 1))):.3f}", flush=True)


if __name__ == "__main__":
    main()
