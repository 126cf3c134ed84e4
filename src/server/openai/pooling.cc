// The routes that give numbers for texts: /v1/embeddings, /score and /rerank.
#include <openssl/evp.h>

#include <algorithm>
#include <cmath>
#include <ctime>
#include <functional>
#include <numeric>

#include "base/format.h"
#include "base/json.h"
#include "server/limits.h"
#include "server/openai/routes.h"
#include "server/reply.h"
#include "server/request_fields.h"

namespace plait::openai {
namespace {

using Results = std::span<const ChoiceUpdate>;

// Never streamed.
class ResultWriter final : public ReplyWriter {
 public:
  ResultWriter(Json envelope, std::function<Json(Results)> describe)
      : envelope_(std::move(envelope)), describe_(std::move(describe)) {}

  std::string whole(const Generation& generation, Results results) override {
    const int64_t tokens = generation.usage().prompt_tokens;
    envelope_.update(describe_(results));
    envelope_["usage"] = {{"prompt_tokens", tokens}, {"total_tokens", tokens}};
    return json_text(envelope_);
  }
  std::string whole_failure(const StatusError& error) override {
    return error_body(error.status(), error.what());
  }

 private:
  Json envelope_;
  std::function<Json(Results)> describe_;
};

http::Response start(const ServedModel& model, const http::Request& request, Fields& fields,
                     std::string_view id_prefix, GenerationRequest generation,
                     std::function<Json(Results)> describe) {
  refuse_unimplemented(fields, model.task == Task::kScore ? "documents" : "");
  truncate_prompts(fields, model, generation);
  read_scheduling(fields, generation);
  Json envelope = {{"id", std::string(id_prefix) + read_label(fields, request)},
                   {"object", "list"},
                   {"created", std::time(nullptr)},
                   {"model", model.names.front()}};
  fields.find("user");
  generation.label = read_given_label(fields, request);
  fields.log_unread();
  return start_reply(model, request, std::move(generation), false,
                     std::make_unique<ResultWriter>(std::move(envelope), std::move(describe)));
}

Json embedding_json(std::vector<float> values, int dimensions, bool base64) {
  values.resize(dimensions);
  const double length =
      std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
  for (float& value : values) value = static_cast<float>(value / std::max(length, 1e-12));
  if (!base64) return values;
  const int bytes = dimensions * static_cast<int>(sizeof(float));
  std::vector<unsigned char> text(ceil_div(bytes, 3) * 4 + 1);
  const int count =
      EVP_EncodeBlock(text.data(), reinterpret_cast<const unsigned char*>(values.data()), bytes);
  return std::string(text.begin(), text.begin() + count);
}

std::vector<std::string> read_texts(Fields& fields, const char* name) {
  const Json& value = fields.required(name);
  if (value.is_object() || value.empty() || !std::ranges::all_of(value, &Json::is_string)) {
    reject_value(name, "a string, or a list of at least one", value);
  }
  require_at_most(name, value.size(), "texts", kMaxChoices, "Split the request.");
  return {value.begin(), value.end()};
}

// With a template from --chat-template, a pair is two messages. Otherwise its texts are joined.
GenerationRequest scoring_request(const ServedModel& model, const std::vector<std::string>& queries,
                                  const std::vector<std::string>& documents) {
  if (queries.size() != 1 && queries.size() != documents.size()) {
    throw RequestError("Give one query, or one for each document.", "queries");
  }
  size_t bytes = 0;
  for (size_t i = 0; i < documents.size(); ++i)
    bytes += queries[i % queries.size()].size() + documents[i].size();
  require_at_most("documents", bytes, "bytes with the query before each", kMaxBytesOfAllPairs,
                  "Split the request.");
  GenerationRequest request{
      .sampling = {.temperature = 0, .logprobs = 0, .logprob_tokens = model.classifier_tokens},
      .max_tokens = 1};
  for (size_t i = 0; i < documents.size(); ++i) {
    const std::string& query = queries[i % queries.size()];
    const Json pair = Json::array({{{"role", "query"}, {"content", query}},
                                   {{"role", "document"}, {"content", documents[i]}}});
    const std::string text = model.chat ? model.chat->render(pair) : query + documents[i];
    request.prompts.push_back(model.tokenizer->encode(text, !model.chat));
  }
  return request;
}

double score_of(const ChoiceUpdate& result) {
  const TokenScore& score = result.scores.front();
  return 1 / (1 + std::exp(double{score.top[0].logprob} - score.top[1].logprob));
}

}  // namespace

http::Response embeddings(const ServedModel& model, const http::Request& request) {
  const Json body = parse_body(request.body);
  Fields fields(body);
  check_model(fields, model, Task::kEmbed);
  const int dimensions = fields.integer("dimensions", 1, model.hidden).value_or(model.hidden);
  const bool base64 = fields.one_of("encoding_format", {"float", "base64"}) == "base64";
  GenerationRequest generation{
      .prompts = read_prompts(fields, "input", model), .max_tokens = 0, .pooling = model.pooling};
  return start(model, request, fields, "embd-", std::move(generation), [=](Results results) {
    Json data = Json::array();
    for (const ChoiceUpdate& result : results) {
      data.push_back({{"index", result.choice},
                      {"object", "embedding"},
                      {"embedding", embedding_json(result.pooled, dimensions, base64)}});
    }
    return Json{{"data", std::move(data)}};
  });
}

http::Response score(const ServedModel& model, const http::Request& request) {
  const Json body = parse_body(request.body);
  Fields fields(body);
  check_model(fields, model, Task::kScore);
  const auto queries = read_texts(fields, fields.mentions("text_1") ? "text_1" : "queries");
  const auto documents = read_texts(fields, fields.mentions("text_2") ? "text_2" : "documents");
  return start(
      model, request, fields, "score-", scoring_request(model, queries, documents),
      [](Results results) {
        Json data = Json::array();
        for (const ChoiceUpdate& result : results) {
          data.push_back(
              {{"index", result.choice}, {"object", "score"}, {"score", score_of(result)}});
        }
        return Json{{"data", std::move(data)}};
      });
}

http::Response rerank(const ServedModel& model, const http::Request& request) {
  const Json body = parse_body(request.body);
  Fields fields(body);
  check_model(fields, model, Task::kScore);
  const auto documents = read_texts(fields, "documents");
  const size_t top = fields.integer("top_n", 0).value_or(0);
  GenerationRequest generation = scoring_request(model, {fields.required_text("query")}, documents);
  return start(model, request, fields, "rerank-", std::move(generation), [=](Results results) {
    std::vector<size_t> order(results.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return score_of(results[i]); });
    if (top > 0 && top < order.size()) order.resize(top);
    Json ranked = Json::array();
    for (const size_t i : order) {
      ranked.push_back({{"index", i},
                        {"document", {{"text", documents[i]}}},
                        {"relevance_score", score_of(results[i])}});
    }
    return Json{{"results", std::move(ranked)}};
  });
}

}  // namespace plait::openai
