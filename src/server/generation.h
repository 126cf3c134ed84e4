// The one request that every API converts to, and the one stream of updates that each renders.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "server/answer_text.h"
#include "server/served_model.h"

namespace plait {

struct GenerationRequest {
  std::vector<std::vector<int32_t>> prompts;
  int n = 1;  // Answers to each prompt. Choice c answers prompt c / n.
  SamplingParams sampling;
  Constraints constraints;

  // A request that the context cannot hold is refused. Absent: `default_max_tokens`, then the
  // model's default, then no limit, each cut to what fits.
  std::optional<int> max_tokens;
  std::optional<int> default_max_tokens;

  std::vector<std::string> stop_strings;  // They apply after any reasoning.
  std::vector<int32_t> stop_token_ids;
  bool ignore_eos = false;
  bool include_stop_in_text = false;
  bool skip_special_tokens = true;
  Parsing parsing;
  Pooling pooling = Pooling::kNone;

  // As in Request. Boundaries are those of a lone prompt.
  int priority = 0;
  std::string cache_salt;
  std::vector<int> boundaries;
  std::string label;
};

struct Ending {
  enum class Cause : uint8_t { kEndOfSequence, kStopToken, kStopString, kLength };

  Cause cause = Cause::kLength;
  int32_t stop_token = 0;   // With kStopToken.
  std::string stop_string;  // With kStopString.
  bool called = false;      // The answer has tool calls, and they are whole.
};

// What one choice has gained since the last update. A choice's updates, joined, are the same
// whenever they were taken.
struct ChoiceUpdate {
  int choice = 0;
  bool first = true;
  std::vector<TokenScore> prompt_scores;  // In the first. Element i scores prompt token i + 1.
  std::vector<int32_t> tokens;
  std::vector<TokenScore> scores;  // One for each token, if logprobs were asked for.
  std::vector<Part> parts;         // Valid UTF-8. They may lag behind the tokens.
  std::vector<float> pooled;
  std::optional<Ending> ending;  // In the last.
};

struct Usage {
  int64_t prompt_tokens = 0;
  int64_t completion_tokens = 0;
  int64_t reasoning_tokens = 0;  // Among those.
  int64_t cached_tokens = 0;     // Among the prompt's. Known from the first update on.
};

// A request under way. The engine's thread only queues its tokens: decoding and matching happen in
// `advance`, on the caller's. Destroying it cancels whatever still runs.
class Generation {
 public:
  // `wake` is called from any thread when `advance` has work, and must be quick. Throws
  // RequestError, having started nothing.
  Generation(const ServedModel& model, GenerationRequest request, std::function<void()> wake);
  ~Generation();
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;

  // Takes in what the engine has produced, without waiting, and says whether every choice has
  // ended. Throws StatusError if the engine failed or the server is shutting down.
  bool advance();

  // An update for each choice that has news, in order of choice.
  std::vector<ChoiceUpdate> take_updates();

  const GenerationRequest& request() const { return request_; }
  const std::vector<int32_t>& prompt_of(int choice) const;
  Usage usage() const;
  Usage usage_of(int choice) const;

 private:
  struct Arrival;
  class Inbox;
  struct Choice;

  Request engine_request(int choice) const;
  void accept(Arrival& arrival);
  std::optional<Ending> read_text(Choice& choice, const Arrival& arrival);
  void record_time(Choice& choice, const Arrival& arrival);
  void end(Choice& choice, Ending ending);
  void cancel_unfinished();

  const ServedModel& model_;
  const std::chrono::steady_clock::time_point arrived_ = std::chrono::steady_clock::now();
  GenerationRequest request_;
  std::shared_ptr<Inbox> inbox_;
  std::vector<Choice> choices_;
  std::vector<RequestId> ids_;
  size_t unfinished_ = 0;
  std::optional<std::stop_callback<std::function<void()>>> on_shutdown_;
};

}  // namespace plait
