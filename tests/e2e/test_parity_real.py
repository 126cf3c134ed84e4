"""A trained model, through the official client, against transformers."""

import pytest
import torch
import transformers
from parity.yardstick import Answer, assert_parity, compare, request_fields

GENERATED = 64
QUESTION = (
    "My sister is moving to a small town on the coast next month, and she has never lived near the "
    "sea. She wants to know why the tide comes in twice a day, why it is higher in some weeks than "
    "in others, and what she should check before she walks out to the rocks. Explain it simply."
)


def test_logprobs_of_a_real_answer_match_transformers(plait, real_model):
    openai = pytest.importorskip("openai")
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], tokenize=False, add_generation_prompt=True
    )
    with (
        plait.serve(real_model) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client,
    ):
        reply = client.completions.create(
            model=server.model,
            prompt=prompt,
            max_tokens=GENERATED,
            temperature=0,
            extra_body=request_fields(),
        )
    choice = reply.choices[0].model_dump()
    print(choice["text"])
    assert len(choice["token_ids"]) == GENERATED
    assert choice["text"] == tokenizer.decode(choice["token_ids"], skip_special_tokens=True)

    model = transformers.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    assert_parity(compare(model, [Answer.from_choice(choice, tokenizer.encode(prompt))]))
