"""The trained model that tests use."""

from pathlib import Path

import huggingface_hub

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download_real_model():
    """Its folder. Hugging Face's client fetches it, so no fault of ours can skip a test."""
    # The commit that is served: a mirror's description of main may name one that it lacks.
    commit = Path(huggingface_hub.hf_hub_download(REAL_MODEL, "config.json")).parent.name
    patterns = ["*.json", "*.safetensors"]
    return Path(
        huggingface_hub.snapshot_download(REAL_MODEL, revision=commit, allow_patterns=patterns)
    )
