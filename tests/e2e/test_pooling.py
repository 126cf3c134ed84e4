"""Embeddings and scores, against transformers."""

import json

import openai
import pytest
import tiny
import torch
from launcher import ApiError
from parity import checkpoints
from parity.cases import CASES
from parity.yardstick import ALLOWED_RATIO
from tokenizers import Tokenizer

TEXTS = [*tiny.SAMPLES[:4], " ".join(tiny.SAMPLES * 3)]
CHUNKED = ("--max-num-batched-tokens", 128)
RERANKER = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["n", "y"],
    "is_original_qwen3_reranker": True,
}


def write(folder, name):
    tiny.write_folder(folder, tiny.train_tokenizer())

    model = checkpoints.write(CASES[name], folder)
    return model, Tokenizer.from_file(str(folder / "tokenizer.json"))


def assert_parity(ours, model, compute):
    """`compute(model)` gives the same values as a tensor."""
    exact = compute(model)
    theirs = compute(model.bfloat16()).float()
    assert (torch.tensor(ours) - exact).norm() <= ALLOWED_RATIO * (theirs - exact).norm()


def embed(server, **fields):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        return [
            item.embedding
            for item in client.embeddings.create(model=server.model, input=TEXTS, **fields).data
        ]


@pytest.mark.parametrize("pooling", ["LAST", "MEAN"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3.5-text-yarn"])
def test_embeddings(plait, tmp_path, name, pooling):
    model, tokenizer = write(tmp_path, name)
    flags = ("--runner", "pooling", "--pooler-config.pooling_type", pooling)
    with plait.serve(tmp_path, *flags, *CHUNKED) as server:
        ours = embed(server)  # The client asks for base64.
        assert embed(server, encoding_format="float") == ours
        short = embed(server, dimensions=16)
        with pytest.raises(ApiError, match="/v1/embeddings"):
            server.complete("a")
    with plait.serve(tmp_path, *flags) as server:
        assert embed(server) == ours
    torch.testing.assert_close(
        torch.tensor(short), torch.nn.functional.normalize(torch.tensor(ours)[:, :16])
    )

    def compute(model):
        states = (
            model.model(torch.tensor([tokenizer.encode(text).ids]))[0][0].float() for text in TEXTS
        )
        return torch.nn.functional.normalize(
            torch.stack([s[-1] if pooling == "LAST" else s.mean(0) for s in states])
        )

    assert_parity(ours, model, compute)


def test_a_model_saved_without_its_head_embeds_as_its_folder_says(plait, tmp_path):
    model, _ = write(tmp_path, "qwen3")
    with plait.serve(
        tmp_path, "--runner", "pooling", "--pooler-config.pooling_type", "MEAN"
    ) as server:
        expected = embed(server)
    config = (tmp_path / "config.json").read_text()
    model.model.bfloat16().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(config)
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    with plait.serve(tmp_path) as server:
        assert embed(server) == expected
    assert "cannot generate" in plait.refusal(tmp_path, "--runner", "generate")


def test_scores_and_reranking(plait, tmp_path):
    model, tokenizer = write(tmp_path, "qwen3")
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    flags = ("--runner", "pooling", "--hf-overrides", json.dumps(RERANKER))
    documents = [*TEXTS, *(text[:9] for text in tiny.SAMPLES)]

    def scores(server, request):
        return [item["score"] for item in server.post("/score", request)["data"]]

    with plait.serve(tmp_path, *flags, "--chat-template", template) as server:
        ours = scores(server, {"queries": "Tides", "documents": documents})
        ranked = server.post("/v2/rerank", {"query": "Tides", "documents": documents, "top_n": 3})[
            "results"
        ]
    best = sorted(zip(ours, documents, strict=True), reverse=True)[:3]
    assert [(item["relevance_score"], item["document"]["text"]) for item in ranked] == best
    with plait.serve(tmp_path, *flags) as server:
        assert scores(server, {"text_1": "<query>Tides<document>", "text_2": documents}) == ours

    def compute(model):
        prompts = (tokenizer.encode(f"<query>Tides<document>{text}").ids for text in documents)
        logits = torch.stack([model(torch.tensor([ids])).logits[0, -1] for ids in prompts]).float()
        return logits[:, tokenizer.token_to_id("y")] - logits[:, tokenizer.token_to_id("n")]

    assert_parity(torch.tensor(ours, dtype=torch.float64).logit().tolist(), model, compute)
