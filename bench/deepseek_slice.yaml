# Eight layers of DeepSeek-V4.1-Flash, which fit one H100: every kind of layer, at its real width and
# with all experts. Only the Engram tables are shrunk.
#   plait bench FOLDER --config bench/deepseek_slice.yaml
# FOLDER needs only the published config.json.
load-format: dummy
hf-overrides:
  text_config:
    num_hidden_layers: 8
    compress_ratios: [0, 0, 2, 2, 1, 1, 1, 1, 0, 0, 0]
    kv_source_layer_ids: [2, 4]
    index_source_layer_ids: [2, 4, 6]
    candidate_source_layer_id: 4
    engram_layer_ids: [1, 3]
    engram_vocab_size: 65536
    engram_num_embeddings: [1574980, 1580602]
    dspark_target_layer_ids: [5, 6, 7]
