// The routes that generate nothing: /v1/models, /tokenize and /detokenize.
#include <ctime>

#include "base/error.h"
#include "base/json.h"
#include "server/openai/messages.h"
#include "server/openai/request.h"
#include "server/openai/routes.h"

namespace plait::openai {
namespace {

std::vector<int32_t> encode(Fields& fields, const ServedModel& model) {
  const std::optional<std::string> prompt = fields.text("prompt");
  if (prompt.has_value() == (fields.find("messages") != nullptr)) {
    throw RequestError("Give either `prompt` or `messages`.", "prompt");
  }
  if (!prompt) return encode_conversation(model, read_conversation(fields, model));
  const bool add_special_tokens = fields.boolean("add_special_tokens").value_or(true);
  return model.tokenizer_for("prompt").encode(*prompt, add_special_tokens);
}

}  // namespace

http::Response models(const ServedModel& model, const http::Request&) {
  static const int64_t created = std::time(nullptr);
  Json cards = Json::array();
  for (const std::string& name : model.names) {
    cards.push_back({{"id", name},
                     {"object", "model"},
                     {"created", created},
                     {"owned_by", "plait"},
                     {"root", model.source},
                     {"parent", nullptr},
                     {"max_model_len", model.max_model_len()},
                     {"permission", Json::array()}});
  }
  return {.body = json_text({{"object", "list"}, {"data", std::move(cards)}})};
}

http::Response tokenize(const ServedModel& model, const http::Request& request) {
  const Json body = parse_body(request.body);
  Fields fields(body);
  check_model(fields, model, std::nullopt);
  refuse_unimplemented(fields);
  const std::vector<int32_t> tokens = encode(fields, model);
  Json strings;
  if (fields.boolean("return_token_strs").value_or(false)) {
    strings = Json::array();
    for (const int32_t token : tokens) strings.push_back(model.tokenizer->token_string(token));
  }
  fields.log_unread();
  return {.body = json_text({{"count", tokens.size()},
                             {"max_model_len", model.max_model_len()},
                             {"tokens", tokens},
                             {"token_strs", std::move(strings)}})};
}

http::Response detokenize(const ServedModel& model, const http::Request& request) {
  const Json body = parse_body(request.body);
  Fields fields(body);
  check_model(fields, model, std::nullopt);
  const Tokenizer& tokenizer = model.tokenizer_for("tokens");
  const auto tokens = read_token_ids(fields.required("tokens"), "tokens", model.vocabulary);
  fields.log_unread();
  return {.body = json_text({{"prompt", tokenizer.decode(tokens)}})};
}

}  // namespace plait::openai
