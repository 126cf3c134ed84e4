#include "server/request_fields.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <limits>
#include <random>

#include "base/format.h"
#include "base/json.h"
#include "server/limits.h"
#include "server/status_error.h"
#include "trace/span.h"

namespace plait {
namespace {

struct Unimplemented {
  std::string_view field;
  std::string_view neutral = "null";  // The value that asks for nothing, which clients often send.
};

constexpr auto kUnimplemented = std::to_array<Unimplemented>({
    {"repetition_detection"},
    {"logits_processors", "[]"},
    {"best_of", "1"},
    {"use_beam_search", "false"},
    {"length_penalty", "1"},
    {"functions", "[]"},
    {"function_call", R"("none")"},
    {"documents", "[]"},
    {"suffix", R"("")"},
    {"prompt_embeds"},
    {"modalities", R"(["text"])"},
    {"audio"},
    {"mm_processor_kwargs", "{}"},
    {"spaces_between_special_tokens", "true"},
    {"kv_transfer_params"},
    {"vllm_xargs", "{}"},
});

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
  sampling.repetition_penalty =
      fields.number("repetition_penalty", 0, 1e6).value_or(sampling.repetition_penalty);
  sampling.frequency_penalty = fields.number("frequency_penalty", -2, 2).value_or(0);
  sampling.presence_penalty = fields.number("presence_penalty", -2, 2).value_or(0);
  if (const auto seed = fields.bits("seed"); seed != kUnsetSeed) sampling.seed = seed;
  return sampling;
}

std::vector<std::string> read_stop_strings(Fields& fields, std::string_view name) {
  const Json* value = fields.find(name);
  if (!value) return {};
  const auto reject = [&] {
    reject_value(std::string(name),
                 str("a string or a list of up to {}, none empty", kMaxStopStrings), *value);
  };
  if (value->is_object() || value->size() > kMaxStopStrings) reject();
  std::vector<std::string> stops;
  for (const Json& stop : *value) {  // A lone value iterates over itself.
    if (!stop.is_string() || stop == "") reject();
    stops.push_back(stop.get<std::string>());
    require_at_most(name, stops.back().size(), "bytes in one string", kMaxPhraseBytes,
                    "Shorten it.");
  }
  return stops;
}

std::vector<TokenBias> read_logit_bias(Fields& fields) {
  constexpr double kMaxBias = 100;
  std::vector<TokenBias> biases;
  const Json* given = fields.object("logit_bias");
  if (!given) return biases;
  require_at_most("logit_bias", given->size(), "entries", kMaxBiases,
                  "To allow only a few tokens, use `allowed_token_ids`.");
  for (const auto& [key, value] : given->get_ref<const Json::object_t&>()) {
    int32_t token = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), token);
    if (error != std::errc() || *end != '\0' || !value.is_number()) {
      reject_value("logit_bias", "an object from token ids to numbers", Json{{key, value}});
    }
    biases.push_back(
        {token, static_cast<float>(std::clamp(value.get<double>(), -kMaxBias, kMaxBias))});
  }
  return biases;
}

// A word has other tokens after a space. Those count too, unless the space is a token of its own.
std::vector<std::vector<int32_t>> read_bad_words(Fields& fields, const ServedModel& model) {
  std::vector<std::vector<int32_t>> words;
  const Json* given = fields.list("bad_words");
  if (given) require_at_most("bad_words", given->size(), "entries", kMaxBiases);
  for (size_t i = 0; given && i < given->size(); ++i) {
    const Json& word = (*given)[i];
    const std::string text =
        word.is_string() ? std::string(trim_spaces(word.get_ref<const std::string&>())) : "";
    if (text.empty()) reject_value(str("bad_words[{}]", i), "a word", word);
    require_at_most("bad_words", text.size(), "bytes in one word", kMaxPhraseBytes, "Shorten it.");
    const Tokenizer& tokenizer = model.tokenizer_for("bad_words");
    words.push_back(tokenizer.encode(text, false));
    std::vector<int32_t> spaced = tokenizer.encode(" " + text, false);
    if (spaced.size() <= words.back().size()) words.push_back(std::move(spaced));
  }
  return words;
}

Constraints read_constraints(Fields& fields, const ServedModel& model) {
  Constraints constraints{.logit_bias = read_logit_bias(fields),
                          .bad_words = read_bad_words(fields, model),
                          .min_tokens = fields.integer("min_tokens", 0).value_or(0)};
  if (const Json* ids = fields.find("allowed_token_ids")) {
    constraints.allowed_tokens = read_token_ids(*ids, "allowed_token_ids", model.vocabulary);
    if (ids->empty()) reject_value("allowed_token_ids", "a list of at least one id", *ids);
    require_at_most("allowed_token_ids", ids->size(), "ids", model.vocabulary, "Give each once.");
  }
  return constraints;
}

// Each is text or a list of ids.
std::vector<const Json*> split_prompts(const Json& value) {
  if (!value.is_array() || value.empty() || value.front().is_number()) return {&value};
  std::vector<const Json*> prompts;
  for (const Json& prompt : value) prompts.push_back(&prompt);
  return prompts;
}

std::vector<int32_t> encode(const Json& prompt, const std::string& name, const ServedModel& model,
                            bool add_special_tokens) {
  std::vector<int32_t> ids;
  if (prompt.is_string()) {
    const trace::HostSpan span("tokenise");
    ids =
        model.tokenizer_for(name).encode(prompt.get_ref<const std::string&>(), add_special_tokens);
  } else if (prompt.is_array()) {
    ids = read_token_ids(prompt, name, model.vocabulary);
  } else {
    reject_value(name, "text, token ids, or a list of either", prompt);
  }
  if (ids.empty()) reject_value(name, "at least one token long", prompt);
  return ids;
}

}  // namespace

void check_model(Fields& fields, const ServedModel& model, std::optional<Task> task) {
  if (task && task != model.task) {
    constexpr std::array kUses{
        "generates text. For embeddings or scores, start the server with --runner pooling",
        "gives embeddings. Use /v1/embeddings", "gives scores. Use /score or /rerank"};
    throw RequestError(str("This route is not for this model, which {}.",
                           kUses.at(static_cast<size_t>(model.task))),
                       "model");
  }
  const std::string name = fields.text("model").value_or("");
  if (name.empty() || std::ranges::count(model.names, name) > 0) return;
  throw StatusError(
      404,
      str("The model `{:.200}` does not exist. This server has `{}`.", name, model.names.front()),
      "model");
}

void refuse_unimplemented(Fields& fields, std::string_view except) {
  for (const auto& [field, neutral] : kUnimplemented) {
    const Json* value = fields.find(field);
    if (value && field != except && *value != parse_json(neutral)) {
      throw RequestError(
          str("`{}` is not implemented in Plait. Leave it out, or send {}.", field, neutral),
          std::string(field));
    }
  }
}

std::string random_label() {
  thread_local std::mt19937_64 random = [] {
    std::random_device device;
    std::seed_seq seed{device(), device(), device(), device()};
    return std::mt19937_64(seed);
  }();
  return str("{:016x}{:016x}", random(), random());
}

std::string read_given_label(Fields& fields, const http::Request& request) {
  std::string label = fields.text("request_id").value_or("");
  if (const auto header = request.header("x-request-id"); !header.empty()) label = header;
  if (label.size() > kMaxLabelBytes) {  // Every event of a stream repeats it.
    reject_value("request_id", str("at most {} bytes long", kMaxLabelBytes), label);
  }
  return label;
}

std::string read_label(Fields& fields, const http::Request& request) {
  const std::string label = read_given_label(fields, request);
  return label.empty() ? random_label() : label;
}

GenerationRequest read_generation(Fields& fields, const ServedModel& model,
                                  std::string_view stop_field) {
  GenerationRequest request{
      .n = fields.integer("n", 1, kMaxN).value_or(1),
      .sampling = read_sampling(fields, model),
      .constraints = read_constraints(fields, model),
      .stop_strings = read_stop_strings(fields, stop_field),
      .ignore_eos = fields.boolean("ignore_eos").value_or(false),
      .include_stop_in_text = fields.boolean("include_stop_str_in_output").value_or(false),
      .skip_special_tokens = fields.boolean("skip_special_tokens").value_or(true)};
  if (const Json* ids = fields.find("stop_token_ids")) {
    request.stop_token_ids = read_token_ids(*ids, "stop_token_ids", model.vocabulary);
    require_at_most("stop_token_ids", ids->size(), "ids", kMaxStopTokens);
  }
  request.parsing.hides_reasoning = !fields.boolean("include_reasoning").value_or(true);
  read_scheduling(fields, request);
  return request;
}

void read_scheduling(Fields& fields, GenerationRequest& request) {
  request.priority = fields.integer("priority", std::numeric_limits<int>::min()).value_or(0);
  const std::optional<std::string> salt = fields.text("cache_salt");
  if (salt && (salt->empty() || salt->size() > kMaxSaltBytes)) {
    reject_value("cache_salt", str("a non-empty string of at most {} bytes", kMaxSaltBytes), *salt);
  }
  request.cache_salt = salt.value_or("");
}

std::vector<std::vector<int32_t>> read_prompts(Fields& fields, const std::string& name,
                                               const ServedModel& model) {
  const bool add_special_tokens = fields.boolean("add_special_tokens").value_or(true);
  const std::vector<const Json*> given = split_prompts(fields.required(name));
  require_at_most(name, given.size(), "entries", kMaxChoices, "Split the request.");
  std::vector<std::vector<int32_t>> prompts;
  prompts.reserve(given.size());
  for (const Json* prompt : given) {
    prompts.push_back(encode(*prompt, name, model, add_special_tokens));
  }
  return prompts;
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

}  // namespace plait
