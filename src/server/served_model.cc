#include "server/served_model.h"

#include "base/error.h"
#include "base/format.h"

namespace plait {

const Tokenizer& ServedModel::tokenizer_for(std::string_view field) const {
  if (tokenizer) return *tokenizer;
  throw RequestError(str("`{}` needs a tokenizer, and this server was started with "
                         "--skip-tokenizer-init. Send token ids to /v1/completions.",
                         field),
                     std::string(field));
}

SamplingParams ServedModel::default_sampling() const {
  const SamplingParams neutral;
  return {.temperature = defaults.temperature.value_or(neutral.temperature),
          .top_k = defaults.top_k.value_or(neutral.top_k),
          .top_p = defaults.top_p.value_or(neutral.top_p),
          .min_p = defaults.min_p.value_or(neutral.min_p),
          .repetition_penalty = defaults.repetition_penalty.value_or(neutral.repetition_penalty)};
}

}  // namespace plait
