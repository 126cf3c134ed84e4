// A model as every API sees it: its names, its text, its defaults and its engine.
#pragma once

#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "checkpoint/generation_config.h"
#include "engine/engine.h"
#include "text/template/chat_template.h"
#include "text/tokenizer/tokenizer.h"

namespace plait {

// Fixed once serving starts, so any thread may read it.
struct ServedModel {
  std::vector<std::string> names;  // Requests may use any. Replies use the first.
  std::string source;              // The hub name or folder that was loaded.
  int vocabulary = 0;

  std::optional<Tokenizer> tokenizer;
  std::optional<ChatTemplate> chat_template;
  std::shared_ptr<const Json> template_kwargs;  // Null, or an object that requests add to.

  GenerationConfig defaults;
  int max_logprobs = kMaxTopLogprobs;

  Engine* engine = nullptr;
  std::stop_token shutdown;  // Ends every generation with an error.

  int max_model_len() const { return engine->limits().max_model_len; }

  // Throws RequestError, blaming `field`, if there is none.
  const Tokenizer& tokenizer_for(std::string_view field) const;

  // What a request that sets nothing is sampled with.
  SamplingParams default_sampling() const;
};

}  // namespace plait
