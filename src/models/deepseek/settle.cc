// What the flags and the tokenizer add to config.json.
#include <algorithm>

#include "base/format.h"
#include "models/deepseek/model.h"
#include "text/tokenizer/folded_ids.h"

namespace plait::deepseek {
namespace {

std::vector<int32_t> read_token_map(const std::filesystem::path& folder, int vocabulary,
                                    const DeepSeekConfig& config) {
  std::vector<int32_t> map = fold_token_ids(Tokenizer::load(folder));
  const int count = map.empty() ? 0 : std::ranges::max(map) + 1;
  if (count != config.folded_tokens || std::ssize(map) <= config.engram.pad_token) {
    throw ConfigError(
        str("{} folds to {} tokens, but engram_compressed_vocab_size is {}, so Engram would read "
            "the wrong rows. Use the tokenizer that was published with these weights.",
            (folder / "tokenizer.json").string(), count, config.folded_tokens));
  }
  // Ids that no token has count as padding.
  const int32_t padding = map[config.engram.pad_token];
  map.resize(vocabulary, padding);
  return map;
}

}  // namespace

void settle(const LoadOptions& options, int vocabulary, DeepSeekConfig& config) {
  const bool rounds = options.state.cache != DType::kBF16;
  config.precision = {.activations = options.formats.activations,
                      .rounds_inputs = rounds && !options.formats.bf16_activations,
                      .packs_caches = rounds};
  if (config.engram.tables.empty()) return;
  if (options.format != LoadFormat::kDummy) {
    config.engram.token_map = read_token_map(options.folder, vocabulary, config);
    return;
  }
  for (int id = 0; id < vocabulary; ++id)
    config.engram.token_map.push_back(id % config.folded_tokens);
}

}  // namespace plait::deepseek
