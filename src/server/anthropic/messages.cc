// POST /v1/messages and /v1/messages/count_tokens
#include <memory>
#include <utility>

#include "base/format.h"
#include "server/anthropic/routes.h"
#include "server/anthropic/signature.h"
#include "server/block_writer.h"
#include "server/request_fields.h"

namespace plait::anthropic {
namespace {

Json error_json(int status, std::string_view message) {
  std::string_view type = status < 500 ? "invalid_request_error" : "api_error";
  if (status == 401) type = "authentication_error";
  if (status == 404) type = "not_found_error";
  if (status == 413) type = "request_too_large";
  if (status == 429) type = "rate_limit_error";
  if (status == 503) type = "overloaded_error";
  return {{"type", "error"}, {"error", {{"type", type}, {"message", message}}}};
}

// A call that was cut short has no input to show.
Json input_of(const std::string& arguments) {
  try {
    Json input = parse_json(arguments);
    return input.is_object() ? input : Json::object();
  } catch (const Error&) {
    return Json::object();
  }
}

bool omits_thinking(Fields& fields) {
  const Json* thinking = fields.object("thinking");
  return thinking &&
         Fields(*thinking, "thinking").one_of("display", {"summarized", "omitted"}) == "omitted";
}

class MessageWriter final : public BlockWriter {
 public:
  MessageWriter(const ServedModel& model, const std::string& label, bool omits_thinking)
      : model_(model), id_("msg_" + label), omits_thinking_(omits_thinking) {}

  std::string_view keep_alive_event() const override {
    return "event: ping\ndata: {\"type\":\"ping\"}\n\n";
  }

  std::string whole_failure(const StatusError& error) override {
    return error_body(error.status(), error.what());
  }

  std::string failure_events(const StatusError& error) override {
    return named_event(error_json(error.status(), error.what()));
  }

  std::string closing_events(const Generation& generation) override {
    return named_event({{"type", "message_delta"},
                        {"delta", stop(generation)},
                        {"usage", usage_json(generation.usage())}}) +
           named_event({{"type", "message_stop"}});
  }

 private:
  std::string start_events(const Generation& generation) override {
    Json message = reply(generation);
    message["usage"]["output_tokens"] = 0;
    message["usage"].erase("output_tokens_details");
    return named_event({{"type", "message_start"}, {"message", std::move(message)}});
  }

  std::string open_events() override {
    Json block = block_json(blocks_.back());
    if (block.contains("signature")) block["signature"] = "";
    return block_event("content_block_start", "content_block", std::move(block));
  }

  std::string delta_events(const std::string& text) override {
    const Part::Kind kind = blocks_.back().kind;
    if (kind == Part::kCall) return delta("input_json_delta", "partial_json", text);
    if (kind == Part::kContent) return delta("text_delta", "text", text);
    return omits_thinking_ ? "" : delta("thinking_delta", "thinking", text);
  }

  std::string close_events() override {
    const Block& block = blocks_.back();
    return (block.kind == Part::kReasoning
                ? delta("signature_delta", "signature", signature_of(block))
                : "") +
           named_event({{"type", "content_block_stop"}, {"index", blocks_.size() - 1}});
  }

  Json reply(const Generation& generation) const override {
    Json message = {{"id", id_},
                    {"type", "message"},
                    {"role", "assistant"},
                    {"model", model_.names.front()},
                    {"content", Json::array()},
                    {"usage", usage_json(generation.usage())}};
    for (const Block& block : blocks_) message["content"].push_back(block_json(block));
    message.update(stop(generation));
    return message;
  }

  std::string block_event(std::string_view type, const char* key, Json value) const {
    return named_event({{"type", type}, {"index", blocks_.size() - 1}, {key, std::move(value)}});
  }

  std::string delta(std::string_view type, const char* key, const std::string& text) const {
    return block_event("content_block_delta", "delta", {{"type", type}, {key, text}});
  }

  // Clients expect a signature, and send it back. Nothing checks it.
  std::string signature_of(const Block& block) const {
    return omits_thinking_ ? signature_holding(block.text) : block.label;
  }

  Json block_json(const Block& block) const {
    if (block.kind == Part::kContent) return {{"type", "text"}, {"text", block.text}};
    if (block.kind == Part::kReasoning) {
      return {{"type", "thinking"},
              {"thinking", omits_thinking_ ? "" : block.text},
              {"signature", signature_of(block)}};
    }
    return {{"type", "tool_use"},
            {"id", "toolu_" + block.label},
            {"name", block.name},
            {"input", input_of(block.text)}};
  }

  // In this dialect the input is the sum of the three counts.
  static Json usage_json(Usage usage) {
    return {{"input_tokens", usage.prompt_tokens - usage.cached_tokens},
            {"output_tokens", usage.completion_tokens},
            {"output_tokens_details", {{"thinking_tokens", usage.reasoning_tokens}}},
            {"cache_creation_input_tokens", 0},
            {"cache_read_input_tokens", usage.cached_tokens}};
  }

  Json stop(const Generation& generation) const {
    Json stop = {{"stop_reason", nullptr}, {"stop_sequence", nullptr}};
    if (!ending_) return stop;
    if (ending_->cause == Ending::Cause::kStopString)
      return {{"stop_reason", "stop_sequence"}, {"stop_sequence", ending_->stop_string}};
    if (ending_->cause == Ending::Cause::kLength) {
      const bool spent =
          generation.usage().completion_tokens == generation.request().default_max_tokens;
      stop["stop_reason"] = spent ? "max_tokens" : "model_context_window_exceeded";
    } else {
      stop["stop_reason"] = ending_->called ? "tool_use" : "end_turn";
    }
    return stop;
  }

  const ServedModel& model_;
  const std::string id_;
  const bool omits_thinking_;
};

}  // namespace

std::string error_body(int status, std::string_view message) {
  return json_text(error_json(status, message));
}

http::Response messages(const ServedModel& model, const http::Request& request) {
  const Json body = parse_body(request.body);
  Fields fields(body);
  check_model(fields, model);
  refuse_unimplemented(fields);
  fields.integer("n", 1, 1);
  GenerationRequest generation = read_generation(fields, model, "stop_sequences");
  fields.required("max_tokens");
  // Agents ask for far more than they need, so this is cut to the room that is left.
  generation.default_max_tokens = fields.integer("max_tokens", 1);
  prepare_answer(model, read_conversation(fields, model), generation);
  if (const auto tokens = std::ssize(generation.prompts[0]); tokens >= model.max_model_len()) {
    // Claude Code looks for these words, and the two numbers, to compact its history.
    throw RequestError(
        str("prompt is too long: {} tokens > {} maximum", tokens, model.max_model_len() - 1),
        "messages");
  }
  const bool omits = omits_thinking(fields);
  const bool stream = fields.boolean("stream").value_or(false);
  auto writer = std::make_unique<MessageWriter>(model, read_label(fields, request), omits);
  generation.label = read_given_label(fields, request);
  fields.log_unread();
  return start_reply(model, request, std::move(generation), stream, std::move(writer));
}

http::Response count_tokens(const ServedModel& model, const http::Request& request) {
  const Json body = parse_body(request.body);
  Fields fields(body);
  check_model(fields, model);
  const size_t tokens = encode_conversation(model, read_conversation(fields, model)).size();
  fields.log_unread();
  return {.body = json_text({{"input_tokens", tokens}})};
}

}  // namespace plait::anthropic
