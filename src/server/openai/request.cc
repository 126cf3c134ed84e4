#include "server/openai/request.h"

#include <algorithm>
#include <array>
#include <random>

#include "base/format.h"
#include "base/json.h"
#include "server/status_error.h"

namespace plait::openai {
namespace {

constexpr int kMaxN = 128;
constexpr size_t kMaxStopStrings = 256;
constexpr size_t kMaxLabelBytes = 256;

struct Unimplemented {
  std::string_view field;
  std::string_view neutral = "null";  // The value that asks for nothing, which clients often send.
};

constexpr auto kUnimplemented = std::to_array<Unimplemented>({
    {"frequency_penalty", "0"},
    {"presence_penalty", "0"},
    {"repetition_penalty", "1"},
    {"repetition_detection"},
    {"logit_bias", "{}"},
    {"allowed_token_ids"},
    {"bad_words", "[]"},
    {"min_tokens", "0"},
    {"logits_processors", "[]"},
    {"logprob_token_ids", "[]"},
    {"best_of", "1"},
    {"use_beam_search", "false"},
    {"length_penalty", "1"},
    {"response_format", R"({"type": "text"})"},
    {"structured_outputs"},
    {"structural_tag"},
    {"guided_json"},
    {"guided_regex"},
    {"guided_choice"},
    {"guided_grammar"},
    {"thinking_token_budget", "-1"},
    {"include_reasoning", "true"},
    {"functions", "[]"},
    {"function_call", R"("none")"},
    {"documents", "[]"},
    {"chat_template"},
    {"suffix", R"("")"},
    {"prompt_embeds"},
    {"modalities", R"(["text"])"},
    {"audio"},
    {"mm_processor_kwargs", "{}"},
    {"spaces_between_special_tokens", "true"},
    {"priority", "0"},
    {"kv_transfer_params"},
    {"vllm_xargs", "{}"},
});

std::string random_label() {
  thread_local std::mt19937_64 random = [] {
    std::random_device device;
    std::seed_seq seed{device(), device(), device(), device()};
    return std::mt19937_64(seed);
  }();
  return str("{:016x}{:016x}", random(), random());
}

std::string read_label(Fields& fields, const http::Request& request) {
  std::string label = fields.text("request_id").value_or("");
  if (const auto header = request.header("x-request-id"); !header.empty()) label = header;
  if (label.size() > kMaxLabelBytes) {  // Every event of a stream repeats it.
    reject_value("request_id", str("at most {} bytes long", kMaxLabelBytes), label);
  }
  return label.empty() ? random_label() : label;
}

SamplingParams read_sampling(Fields& fields, const ServedModel& model) {
  constexpr float kLeastTemperature = 0.01F;
  constexpr uint64_t kUnsetSeed = ~uint64_t{0};  // -1

  SamplingParams sampling = model.default_sampling();
  sampling.temperature = fields.number("temperature", 0, 2).value_or(sampling.temperature);
  if (sampling.temperature > 0) {
    sampling.temperature = std::max(sampling.temperature, kLeastTemperature);
  }
  sampling.top_k = fields.integer("top_k", -1).value_or(sampling.top_k);
  sampling.top_p = fields.number("top_p", 0, 1).value_or(sampling.top_p);
  sampling.min_p = fields.number("min_p", 0, 1).value_or(sampling.min_p);
  if (const auto seed = fields.bits("seed"); seed != kUnsetSeed) sampling.seed = seed;
  return sampling;
}

std::vector<std::string> read_stop_strings(Fields& fields) {
  const Json* value = fields.find("stop");
  if (!value) return {};
  const auto reject = [&] {
    reject_value("stop", str("a string or a list of up to {}, none empty", kMaxStopStrings),
                 *value);
  };
  if (value->is_object() || value->size() > kMaxStopStrings) reject();
  std::vector<std::string> stops;
  for (const Json& stop : *value) {  // A lone value iterates over itself.
    if (!stop.is_string() || stop == "") reject();
    stops.push_back(stop.get<std::string>());
  }
  return stops;
}

}  // namespace

void check_model(Fields& fields, const ServedModel& model) {
  const std::string name = fields.text("model").value_or("");
  if (name.empty() || std::ranges::count(model.names, name) > 0) return;
  throw StatusError(
      404,
      str("The model `{:.200}` does not exist. This server has `{}`.", name, model.names.front()),
      "model");
}

void refuse_unimplemented(Fields& fields) {
  for (const auto& [field, neutral] : kUnimplemented) {
    const Json* value = fields.find(field);
    if (value && *value != parse_json(neutral)) {
      throw RequestError(
          str("`{}` is not implemented in Plait. Leave it out, or send {}.", field, neutral),
          std::string(field));
    }
  }
}

ReplyOptions read_reply_options(Fields& fields, const ServedModel& model,
                                const http::Request& request) {
  // Without a tokenizer, ids are all that a reply can hold.
  const bool ids_only = !model.tokenizer;
  ReplyOptions options{
      .label = read_label(fields, request),
      .stream = fields.boolean("stream").value_or(false),
      .return_token_ids = fields.boolean("return_token_ids").value_or(ids_only),
      .tokens_as_ids = fields.boolean("return_tokens_as_token_ids").value_or(false) || ids_only,
      .prompt_logprobs = read_logprob_count(fields, "prompt_logprobs", model)};
  if (options.stream && options.prompt_logprobs > 0) {
    throw RequestError("`prompt_logprobs` above 0 cannot be streamed. Leave `stream` out.",
                       "prompt_logprobs");
  }
  if (const Json* value = fields.object("stream_options")) {
    if (!options.stream) {
      throw RequestError("`stream_options` needs `stream` to be true.", "stream_options");
    }
    Fields stream_options(*value, "stream_options");
    options.include_usage = stream_options.boolean("include_usage").value_or(false);
    options.continuous_usage = stream_options.boolean("continuous_usage_stats").value_or(false);
    stream_options.log_unread();
  }
  // Labels for a caller's own records.
  for (const std::string_view name : {"user", "metadata"}) fields.find(name);
  return options;
}

GenerationRequest read_generation(Fields& fields, const ServedModel& model) {
  GenerationRequest request{
      .n = fields.integer("n", 1, kMaxN).value_or(1),
      .sampling = read_sampling(fields, model),
      .stop_strings = read_stop_strings(fields),
      .ignore_eos = fields.boolean("ignore_eos").value_or(false),
      .include_stop_in_text = fields.boolean("include_stop_str_in_output").value_or(false),
      .skip_special_tokens = fields.boolean("skip_special_tokens").value_or(true)};
  if (const Json* ids = fields.find("stop_token_ids")) {
    request.stop_token_ids = read_token_ids(*ids, "stop_token_ids", model.vocabulary);
  }
  // Requests share no cache, so any salt is honoured.
  if (fields.text("cache_salt") == "") reject_value("cache_salt", "a non-empty string", "");
  return request;
}

std::optional<int> read_logprob_count(Fields& fields, std::string_view name,
                                      const ServedModel& model) {
  std::optional<int> count = fields.integer(name, -1);
  if (count == -1) count = model.vocabulary;
  if (count > model.max_logprobs) {
    throw RequestError(str("`{}` asks for {} logprobs for each token, and this server gives at "
                           "most {}.",
                           name, *count, model.max_logprobs),
                       std::string(name));
  }
  return count;
}

bool truncate_prompts(Fields& fields, const ServedModel& model, GenerationRequest& request) {
  const int context = model.max_model_len();
  const std::optional<int> limit = fields.integer("truncate_prompt_tokens", -1, context);
  const bool keep_tail = fields.one_of("truncation_side", {"left", "right"}) != "right";
  if (!limit) return false;
  if (limit == 0) reject_value("truncate_prompt_tokens", "positive, or -1 for what fits", 0);

  const int keep = limit == -1 ? std::max(1, context - request.max_tokens.value_or(1)) : *limit;
  bool cut = false;
  for (std::vector<int32_t>& prompt : request.prompts) {
    if (std::ssize(prompt) <= keep) continue;
    if (keep_tail) prompt.erase(prompt.begin(), prompt.end() - keep);
    prompt.resize(keep);
    cut = true;
  }
  return cut;
}

}  // namespace plait::openai
