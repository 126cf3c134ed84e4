#include "checkpoint/deepseek_config.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/format.h"
#include "checkpoint/ngram_hashes.h"
#include "ops/indexer.h"
#include "ops/microscaled.h"
#include "ops/streams.h"

namespace plait {
namespace {

// Far above the real model's, and low enough that a product of two sizes fits an int.
constexpr int kMaxCount = 1024;
constexpr int kMaxWidth = 1 << 16;

void require_value(const Settings& text, std::string_view key, int value) {
  if (text.integer(key, 0, kMaxWidth) == value) return;
  text.refuse(key,
              str("Plait's kernels for this model need {}. Use a checkpoint with that.", value));
}

int read_width(const Settings& text, std::string_view key, int multiple = kMicroGroup) {
  const int width = text.integer(key, 1, kMaxWidth);
  if (width % multiple != 0) {
    text.refuse(key, str("Plait supports only multiples of {}. Use a checkpoint with such a size.",
                         multiple));
  }
  return width;
}

std::vector<int> read_layer_ids(const Settings& text, std::string_view key, int layers) {
  std::vector<int> ids = text.naturals(key);
  if (std::ranges::adjacent_find(ids, std::greater_equal()) != ids.end() ||
      (!ids.empty() && ids.back() >= layers)) {
    text.refuse(key, str("List layers below num_hidden_layers ({}), in ascending order.", layers));
  }
  return ids;
}

ExpertCounts read_counts(const Settings& text, const char* experts_key, const char* top_key) {
  const int experts = text.integer(experts_key, 1, kMostMxExperts);
  return {experts, text.integer(top_key, 1, std::min(experts, kMostMxSlots))};
}

void read_attention(const Settings& text, DeepSeekConfig& config) {
  require_value(text, "head_dim", kLatentWidth);
  require_value(text, "qk_rope_head_dim", 2 * kTurnedPairs);
  text.expect("num_key_value_heads", {"1"});
  text.expect("attention_bias", {"false"});
  config.heads = text.integer("num_attention_heads", 1, kMaxCount);
  config.query_rank = read_width(text, "q_lora_rank");
  config.groups = text.integer("o_groups", 1, config.heads);
  if (config.heads % config.groups != 0) {
    text.refuse("o_groups", str("Set it to a divisor of the {} heads.", config.heads));
  }
  config.group_rank = read_width(text, "o_lora_rank");
  config.window = text.integer("sliding_window", 1, 4 * kMaxCount);

  config.window_frequencies =
      rope_frequencies(text.number("rope_theta", 2, 1e15), 2 * kTurnedPairs);
  text.number("compress_rope_theta", 2, 1e15);  // It has no default.
  for (const char* place : {"rope_scaling", "rope_parameters"}) {
    for (const char* key : {"mscale", "mscale_all_dim", "attention_factor"}) {
      text.child(place).expect(key, {"null"});
    }
  }
  config.record_rope = read_rope_config(text, 2 * kTurnedPairs, false, "compress_rope_theta");
}

void read_ratios(const Settings& text, DeepSeekConfig& config) {
  constexpr const char* kKey = "compress_ratios";
  const std::vector<int> ratios = text.naturals(kKey);
  const size_t layers = config.layers.size();
  if (ratios.size() < layers) {
    text.refuse(kKey, str("It has {} entries, but num_hidden_layers is {}. Give each layer one.",
                          ratios.size(), layers));
  }
  for (size_t i = 0; i < ratios.size(); ++i) {
    if (i >= layers && ratios[i] != 0) {
      text.refuse(kKey,
                  str("Entries after the {} layers' are the drafter's. Set them to 0.", layers));
    }
    if (ratios[i] > 2)
      text.refuse(kKey, "Plait's kernels take the ratios 0, 1 and 2. Use such a checkpoint.");
    if (i < layers) config.layers[i].ratio = ratios[i];
  }
}

// A layer with records reads from the nearest source at or below it.
void read_sources(const Settings& text, const char* key, bool DeepSeekLayer::* role,
                  std::vector<DeepSeekLayer>& layers) {
  for (const int id : read_layer_ids(text, key, static_cast<int>(layers.size()))) {
    layers[id].*role = true;
    if (layers[id].ratio == 0) {
      text.refuse(
          key,
          str("Layer {} has 0 in compress_ratios, and so no records. Take it off the list.", id));
    }
  }
  int source_ratio = 0;
  for (size_t i = 0; i < layers.size(); ++i) {
    if (layers[i].*role) source_ratio = layers[i].ratio;
    if (layers[i].ratio == 0 || layers[i].ratio == source_ratio) continue;
    text.refuse(key, str("Layer {} has {} in compress_ratios, and the nearest source at or below "
                         "it must too. Make the lists agree.",
                         i, layers[i].ratio));
  }
}

void read_candidates(const Settings& text, DeepSeekConfig& config) {
  constexpr const char* kKey = "candidate_source_layer_id";
  const auto layers = static_cast<int>(config.layers.size());
  const int source = text.integer(kKey, -kMaxWidth, layers - 1, -1);
  text.ignore({"candidate_topk_blocks", "candidate_block_size"});
  if (source < 0) return;
  if (!config.layers[source].indexes)
    text.refuse(kKey, "Name one of index_source_layer_ids, or -1.");
  const int blocks = text.integer("candidate_topk_blocks", 1, kMostChosen);
  config.candidate_block_size = text.integer("candidate_block_size", 1, kMaxCount);
  for (int i = source + 1; i < layers; ++i) {
    if (config.layers[i].compresses) {
      text.refuse(kKey, str("Indexers above it must share its records, but layer {} of "
                            "kv_source_layer_ids makes new ones. Make them agree.",
                            i));
    }
    if (!config.layers[i].indexes) continue;
    config.layers[i].takes_candidates = config.layers[source].makes_candidates = true;
    config.candidate_blocks = blocks;
  }
}

void read_records(const Settings& text, DeepSeekConfig& config) {
  read_ratios(text, config);
  read_sources(text, "kv_source_layer_ids", &DeepSeekLayer::compresses, config.layers);
  read_sources(text, "index_source_layer_ids", &DeepSeekLayer::indexes, config.layers);
  for (size_t i = 0; i < config.layers.size(); ++i) {
    if (!config.layers[i].compresses || config.layers[i].indexes) continue;
    text.refuse("index_source_layer_ids",
                str("It lacks layer {} of kv_source_layer_ids, whose records are new. Add it.", i));
  }
  require_value(text, "index_head_dim", kIndexWidth);
  config.index_heads = text.integer("index_n_heads", 1, kMostIndexHeads);
  config.selected = text.integer("index_topk", 1, kMostChosen);
  read_candidates(text, config);
}

void read_experts(const Settings& text, DeepSeekConfig& config) {
  text.expect("hidden_act", {R"("silu")", R"("swish")"});
  text.expect("n_shared_experts", {"1"});
  text.expect("scoring_func", {R"("sqrtsoftplus")"});
  text.expect("topk_method", {R"("noaux_tc")"});
  text.expect("norm_topk_prob", {"true"});
  config.counts = read_counts(text, "n_routed_experts", "num_experts_per_tok");
  config.expert_width = read_width(text, "moe_intermediate_size");
  config.routed_scale = static_cast<float>(text.number("routed_scaling_factor", 1e-6, 1e6));
  config.swiglu_limit = static_cast<float>(text.number("swiglu_limit", 1e-6, 1e30));
}

void read_engram(const Settings& text, int vocabulary, DeepSeekConfig& config) {
  constexpr const char* kRowsKey = "engram_num_embeddings";
  const std::vector<int> ids =
      read_layer_ids(text, "engram_layer_ids", static_cast<int>(config.layers.size()));
  text.ignore({kRowsKey, "engram_max_ngram_size", "engram_n_heads", "engram_head_dim",
               "engram_vocab_size", "engram_compressed_vocab_size"});
  if (ids.empty()) return;
  NgramLookup& lookup = config.engram;
  lookup.order = text.integer("engram_max_ngram_size", 2, kMostNgramTokens);
  lookup.heads = text.integer("engram_n_heads", 1, 64);
  lookup.width = read_width(text, "engram_head_dim");
  lookup.pad_token = text.integer("engram_pad_token_id", 0, vocabulary - 1);
  config.folded_tokens = text.integer("engram_compressed_vocab_size", 1, 1 << 22);

  uint64_t least_prime = text.integer("engram_vocab_size", 2, 1 << 30);
  std::vector<uint64_t> rows;
  std::string wanted;
  for (const int id : ids) {
    config.layers[id].engram = static_cast<int>(lookup.tables.size());
    NgramTable& table = lookup.tables.emplace_back();
    table.multipliers = ngram_multipliers(id, lookup.order, config.folded_tokens);
    uint64_t& sum = rows.emplace_back();
    for (int column = 0; column < lookup.columns(); ++column) {
      table.offsets.push_back(sum);
      sum += table.primes.emplace_back(prime_from(least_prime));
      least_prime = table.primes.back() + 1;
    }
    wanted += str("{}{}", wanted.empty() ? "" : ", ", sum);
  }
  const auto same = [](int stated, uint64_t sum) { return std::cmp_equal(stated, sum); };
  if (!std::ranges::equal(text.naturals(kRowsKey), rows, same)) {
    text.refuse(kRowsKey,
                str("The primes from engram_vocab_size on give [{}]. Make them agree.", wanted));
  }
}

void read_dspark(const Settings& text, int vocabulary, DeepSeekConfig& config) {
  constexpr const char* kTapsKey = "dspark_target_layer_ids";
  const int stages = text.integer("num_nextn_predict_layers", 0, kMaxCount, 0);
  text.ignore({"dspark_block_size", "dspark_markov_rank", kTapsKey, "dspark_n_routed_experts",
               "dspark_num_experts_per_tok"});
  if (stages == 0) return;
  const DSparkConfig& dspark = config.dspark.emplace(DSparkConfig{
      .stages = stages,
      .block = text.integer("dspark_block_size", 1, kPageTokens),
      .markov_rank = read_width(text, "dspark_markov_rank", 8),
      .noise_token = text.integer("dspark_noise_token_id", 0, vocabulary - 1),
      .taps = read_layer_ids(text, kTapsKey, static_cast<int>(config.layers.size())),
      .counts = read_counts(text, "dspark_n_routed_experts", "dspark_num_experts_per_tok")});
  if (dspark.taps.empty())
    text.refuse(kTapsKey, "Name a layer, or set num_nextn_predict_layers to 0.");
}

}  // namespace

DeepSeekConfig read_deepseek_config(const Settings& text, int layers, int vocabulary) {
  DeepSeekConfig config{.layers = std::vector<DeepSeekLayer>(layers)};
  read_width(text, "hidden_size");
  text.expect("tie_word_embeddings", {"false"});
  require_value(text, "hc_mult", kStreams);
  config.mixer_iterations = text.integer("hc_sinkhorn_iters", 1, kMaxCount);
  config.mixer_delta = static_cast<float>(text.number("hc_eps", 0, 1));
  read_attention(text, config);
  read_records(text, config);
  read_experts(text, config);
  read_engram(text, vocabulary, config);
  read_dspark(text, vocabulary, config);
  return config;
}

}  // namespace plait
