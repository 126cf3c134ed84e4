// POST /v1/responses. Nothing is stored: the client sends its whole history each time.
#include <algorithm>
#include <ctime>
#include <memory>
#include <utility>

#include "base/format.h"
#include "server/block_writer.h"
#include "server/openai/responses_input.h"
#include "server/openai/routes.h"
#include "server/request_fields.h"

namespace plait::openai {
namespace {

// A response repeats these fields of its request. The values are their defaults.
Json echo_of(const Json& request, const GenerationRequest& generation) {
  Json echo = {{"instructions", nullptr}, {"max_output_tokens", nullptr},
               {"metadata", nullptr},     {"parallel_tool_calls", true},
               {"reasoning", nullptr},    {"text", {{"format", {{"type", "text"}}}}},
               {"tool_choice", "auto"},   {"tools", Json::array()}};
  echo["temperature"] = generation.sampling.temperature;
  echo["top_p"] = generation.sampling.top_p;
  for (auto& [name, value] : echo.get_ref<Json::object_t&>()) {
    if (const auto given = request.find(name); given != request.end() && !given->is_null())
      value = *given;
  }
  echo["store"] = false;
  return echo;
}

class ResponseWriter final : public BlockWriter {
 public:
  ResponseWriter(const ServedModel& model, const std::string& label, const Json& echo,
                 std::map<std::string, DeclaredTool> tools)
      : tools_(std::move(tools)) {
    envelope_ = {{"id", "resp_" + label},
                 {"object", "response"},
                 {"created_at", std::time(nullptr)},
                 {"completed_at", nullptr},
                 {"model", model.names.front()},
                 {"status", "in_progress"},
                 {"error", nullptr},
                 {"incomplete_details", nullptr},
                 {"output", Json::array()},
                 {"usage", nullptr}};
    envelope_.update(echo);
  }

  std::string whole_failure(const StatusError& error) override {
    return error_body(error.status(), error.what());
  }

  std::string failure_events(const StatusError& error) override {
    // Clients take no event before `created`, even if no token has come.
    const std::string opening = sequence_ == 0 ? opening_events() : "";
    Json response = with_output("incomplete");
    response["status"] = "failed";
    response["error"] = {{"code", "server_error"}, {"message", error.what()}};
    return opening + event("failed", {{"response", std::move(response)}});
  }

  std::string closing_events(const Generation& generation) override {
    return event(cut_short() ? "incomplete" : "completed", {{"response", reply(generation)}});
  }

 private:
  bool cut_short() const { return ending_ && ending_->cause == Ending::Cause::kLength; }
  std::string_view last_status() const { return cut_short() ? "incomplete" : "completed"; }

  std::string start_events(const Generation&) override { return opening_events(); }

  std::string opening_events() {
    const std::string created = event("created", {{"response", envelope_}});
    return created + event("in_progress", {{"response", envelope_}});
  }

  std::string open_events() override {
    const Block& block = blocks_.back();
    Json item = item_json(block, "in_progress");
    if (block.kind != Part::kCall) item["content"] = Json::array();
    const std::string added = item_event("output_item.added", {{"item", std::move(item)}});
    return block.kind == Part::kCall
               ? added
               : added + part_event("content_part.added", {{"part", part_json(block)}});
  }

  std::string delta_events(const std::string& text) override {
    const Block& block = blocks_.back();
    if (block.kind == Part::kContent)
      return part_event("output_text.delta", {{"delta", text}, {"logprobs", Json::array()}});
    if (block.kind == Part::kReasoning)
      return part_event("reasoning_text.delta", {{"delta", text}});
    return declared(block).custom ? ""
                                  : item_event("function_call_arguments.delta", {{"delta", text}});
  }

  std::string close_events() override {
    const Block& block = blocks_.back();
    const Json item = item_json(block, last_status());
    std::string out;
    if (block.kind != Part::kCall) {
      out =
          block.kind == Part::kContent
              ? part_event("output_text.done", {{"text", block.text}, {"logprobs", Json::array()}})
              : part_event("reasoning_text.done", {{"text", block.text}});
      out += part_event("content_part.done", {{"part", part_json(block)}});
    } else if (declared(block).custom) {
      out = item_event("custom_tool_call_input.delta", {{"delta", item["input"]}});
      out += item_event("custom_tool_call_input.done", {{"input", item["input"]}});
    } else {
      out = item_event("function_call_arguments.done",
                       {{"name", item["name"]}, {"arguments", block.text}});
    }
    return out + item_event("output_item.done", {{"item", item}});
  }

  Json with_output(std::string_view status_of_last) const {
    Json response = envelope_;
    for (const Block& block : blocks_) {
      response["output"].push_back(
          item_json(block, &block == &blocks_.back() ? status_of_last : "completed"));
    }
    return response;
  }

  Json reply(const Generation& generation) const override {
    Json response = with_output(last_status());
    response["status"] = last_status();
    if (cut_short()) response["incomplete_details"] = {{"reason", "max_output_tokens"}};
    if (!cut_short()) response["completed_at"] = std::time(nullptr);
    const Usage usage = generation.usage();
    response["usage"] = {{"input_tokens", usage.prompt_tokens},
                         {"input_tokens_details", {{"cached_tokens", usage.cached_tokens}}},
                         {"output_tokens", usage.completion_tokens},
                         {"output_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}},
                         {"total_tokens", usage.prompt_tokens + usage.completion_tokens}};
    return response;
  }

  DeclaredTool declared(const Block& call) const {
    const auto found = tools_.find(call.name);
    return found == tools_.end() ? DeclaredTool{call.name} : found->second;
  }

  std::string id_of(const Block& block) const {
    if (block.kind == Part::kCall) return (declared(block).custom ? "ctc_" : "fc_") + block.label;
    return (block.kind == Part::kContent ? "msg_" : "rs_") + block.label;
  }

  static Json part_json(const Block& block) {
    if (block.kind == Part::kReasoning) return {{"type", "reasoning_text"}, {"text", block.text}};
    return {{"type", "output_text"},
            {"text", block.text},
            {"annotations", Json::array()},
            {"logprobs", Json::array()}};
  }

  Json item_json(const Block& block, std::string_view status) const {
    Json item = {{"id", id_of(block)}, {"status", status}};
    if (block.kind != Part::kCall) {
      item.update(block.kind == Part::kContent
                      ? Json{{"type", "message"}, {"role", "assistant"}}
                      : Json{{"type", "reasoning"}, {"summary", Json::array()}});
      item["content"] = Json::array({part_json(block)});
      return item;
    }
    const DeclaredTool tool = declared(block);
    item.update({{"type", tool.custom ? "custom_tool_call" : "function_call"},
                 {"call_id", "call_" + block.label},
                 {"name", tool.name}});
    if (!tool.name_space.empty()) item["namespace"] = tool.name_space;
    if (tool.custom) {
      const Json text = block.text;
      const Json input = arguments_for_template(text).value("input", text);
      item["input"] = input.is_string() ? input : Json(json_text(input));
    } else {
      item["arguments"] = block.text;
    }
    return item;
  }

  std::string event(std::string_view type, const Json& fields) {
    Json data = {{"type", str("response.{}", type)}, {"sequence_number", sequence_++}};
    data.update(fields);
    return named_event(data);
  }

  std::string item_event(std::string_view type, Json fields) {
    fields["output_index"] = blocks_.size() - 1;
    if (!fields.contains("item")) fields["item_id"] = id_of(blocks_.back());
    return event(type, fields);
  }

  std::string part_event(std::string_view type, Json fields) {
    fields["content_index"] = 0;
    return item_event(type, std::move(fields));
  }

  Json envelope_;
  std::map<std::string, DeclaredTool> tools_;
  int sequence_ = 0;
};

void refuse_stored_state(Fields& fields) {
  for (const char* name : {"previous_response_id", "conversation", "prompt", "background"}) {
    const Json* value = fields.find(name);
    if (!value || *value == false) continue;
    throw RequestError(
        str("`{}` needs stored responses, and Plait keeps none. Send the whole history in `input`.",
            name),
        name);
  }
  fields.one_of("truncation", {"disabled"});
  const Json* include = fields.list("include");
  if (fields.integer("top_logprobs", 0) > 0 ||
      (include && std::ranges::count(*include, Json("message.output_text.logprobs")) > 0)) {
    throw RequestError("Logprobs are not implemented on this route. Use /v1/chat/completions.",
                       "top_logprobs");
  }
  // Labels and hints that change no answer.
  for (const std::string_view name :
       {"store", "metadata", "user", "prompt_cache_key", "service_tier"})
    fields.find(name);
}

}  // namespace

http::Response responses(const ServedModel& model, const http::Request& request) {
  const Json body = parse_body(request.body);
  Fields fields(body);
  check_model(fields, model);
  refuse_unimplemented(fields);
  refuse_stored_state(fields);
  fields.integer("n", 1, 1);
  GenerationRequest generation = read_generation(fields, model);
  generation.max_tokens = fields.integer("max_output_tokens", 1);
  auto [conversation, tools] = read_responses_input(fields, model);
  prepare_answer(model, std::move(conversation), generation);
  const bool stream = fields.boolean("stream").value_or(false);
  auto writer = std::make_unique<ResponseWriter>(model, read_label(fields, request),
                                                 echo_of(body, generation), std::move(tools));
  generation.label = read_given_label(fields, request);
  fields.log_unread();
  return start_reply(model, request, std::move(generation), stream, std::move(writer));
}

}  // namespace plait::openai
