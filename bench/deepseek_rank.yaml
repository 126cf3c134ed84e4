# What one of eight tensor-parallel ranks computes of DeepSeek-V4.1-Flash, as a model for one GPU: all
# 40 layers, with an eighth of the heads, of each expert and of the vocabulary. Nothing is exchanged,
# and the Engram tables are shrunk.
#   plait bench FOLDER --config bench/deepseek_rank.yaml
# FOLDER needs only the published config.json.
load-format: dummy
hf-overrides:
  text_config:
    num_attention_heads: 8
    o_groups: 1
    moe_intermediate_size: 288
    vocab_size: 16160
    dspark_noise_token_id: 0
    engram_compressed_vocab_size: 16160
    engram_vocab_size: 65536
    engram_num_embeddings: [1574980, 1580602]
