"""Small folders to serve with dummy weights, where only text and protocol are under test."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FLAGS = ("--load-format", "dummy")

# Makes a folder's model a hybrid of Gated DeltaNet and attention.
HYBRID = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "max_position_embeddings": 32768,
}

SAMPLES = [
    "The tide doesn't wait; it's 12:45 and they'VE gone, we'll say, for 1234567 reasons.",
    "def f(x):\n\tif x >= 0x1F:  # ok\r\n        return [x ** 2 for _ in ()]\n\n\n}  \n",
    "潮の満ち引きは月の引力による。潮汐是海水的涨落。조석은 달 때문이다",
    "Прилив, παλίρροια, مد وجزر, גאות, ज्वार-भाटा, น้ำขึ้นน้ำลง, Thủy triều",
    "e\u0301 \u00e9 A\u030a \u212b \u1112\u1161\u11ab q\u0307\u0323 \ufb01 \u017f 'S '\u017f",
    "👩\u200d👩\u200d👧 🇳🇱 ❤\ufe0f 🌊🌊 ½ ² ٣٤٥ Ⅻ 𝟘𝟙",
    " \u00a0\u2003\u3000\u2028\u0085\x0b\x0c\x1c\x1f\u180e\u200b\ufeff \x00\x7f\ufffd\U0010ffff  ",
]


def train_tokenizer(pre_tokenizer=None, size=900) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer or pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([*SAMPLES * 8, "a" * 64, Path(__file__).read_text()], trainer)
    return tokenizer


def write_folder(
    folder: Path, tokenizer: Tokenizer, chat_template=CHAT_TEMPLATE, **settings
) -> Path:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 2048,
    } | settings
    text = {"chat_template": chat_template, "bos_token": SPECIAL[0], "eos_token": SPECIAL[2]}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(text))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
