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
#include "server/chat_format.h"
#include "server/metrics.h"
#include "text/tokenizer/tokenizer.h"

namespace plait {

enum class Task : uint8_t { kGenerate, kEmbed, kScore };

// Each field is the flag of the same name.
struct ApiOptions {
  int max_logprobs = kMaxTopLogprobs;
  bool enable_prompt_tokens_details = false;
  bool enable_force_include_usage = false;
  bool exclude_tools_when_tool_choice_none = false;
  bool trust_request_chat_template = false;
  double grammar_timeout = JobLimits().seconds;
};

// Fixed once serving starts, so any thread may read it.
struct ServedModel {
  std::vector<std::string> names;  // Requests may use any. Replies use the first.
  std::string source;              // The hub name or folder that was loaded.
  int vocabulary = 0;
  int hidden = 0;

  std::optional<Tokenizer> tokenizer;
  std::filesystem::path tokenizer_folder;
  std::shared_ptr<const GrammarCompiler> grammars;  // With a tokenizer.
  std::optional<ChatFormat> chat;
  std::shared_ptr<const Json> template_kwargs;  // Null, or an object that requests add to.
  ReasoningFormat reasoning_format = ReasoningFormat::kNone;
  ToolFormat tool_format = ToolFormat::kNone;

  Task task = Task::kGenerate;
  Pooling pooling = Pooling::kLast;        // With kEmbed.
  std::vector<int32_t> classifier_tokens;  // With kScore: no, and yes.

  GenerationConfig defaults;
  ApiOptions options;

  Engine* engine = nullptr;
  trace::Recorder* recorder = nullptr;  // If anything is watched.
  std::shared_ptr<Metrics> metrics;
  std::stop_token shutdown;  // Ends every generation with an error.

  int max_model_len() const { return engine->limits().max_model_len; }

  // Throws RequestError, blaming `field`, if there is none.
  const Tokenizer& tokenizer_for(std::string_view field) const;

  // What a request that sets nothing is sampled with.
  SamplingParams default_sampling() const;
};

}  // namespace plait
