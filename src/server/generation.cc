#include "server/generation.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "base/format.h"
#include "server/status_error.h"
#include "server/stop_matcher.h"
#include "text/tokenizer/stream_decoder.h"

namespace plait {
namespace {

// Bounds what one request can queue.
constexpr size_t kMaxChoices = 4096;

// Clients look for "maximum context length is N tokens" to start shortening their history.
void check_fits(size_t prompt_tokens, std::optional<int> max_tokens, int context) {
  const size_t needed = prompt_tokens + max_tokens.value_or(1);
  if (needed <= static_cast<size_t>(context)) return;
  const std::string limit = str("This model's maximum context length is {} tokens.", context);
  if (!max_tokens) {
    throw RequestError(str("{} However, your prompt has {} tokens, which leaves no room for an "
                           "answer. Shorten the prompt.",
                           limit, prompt_tokens),
                       "input_tokens");
  }
  throw RequestError(
      str("{} However, you requested {} tokens ({} in the prompt, {} for the answer). Shorten the "
          "prompt or lower max_tokens.",
          limit, needed, prompt_tokens, *max_tokens),
      prompt_tokens < static_cast<size_t>(context) ? "max_tokens" : "input_tokens");
}

void check(const GenerationRequest& request, const ServedModel& model) {
  const size_t choices = request.prompts.size() * request.n;
  if (choices > kMaxChoices) {
    throw RequestError(str("The request asks for {} answers, and one may ask for {}. Split it.",
                           choices, kMaxChoices),
                       "n");
  }
  if (request.n > 1 && request.sampling.temperature == 0) {
    throw RequestError("At temperature 0 all answers would be the same, so `n` must be 1.", "n");
  }
  if (!request.stop_strings.empty()) model.tokenizer_for("stop");
  for (const auto& prompt : request.prompts) {
    check_fits(prompt.size(), request.max_tokens, model.max_model_len());
  }
}

}  // namespace

// An Output that owns what it holds.
struct Generation::Arrival {
  int choice = 0;
  std::optional<int32_t> token;
  std::optional<TokenScore> score;
  std::vector<TokenScore> prompt_scores;
  std::optional<FinishReason> finish;
  std::string error;
};

// Shared with the engine's callbacks, which may outlive the generation.
class Generation::Inbox {
 public:
  explicit Inbox(std::function<void()> wake) : wake_(std::move(wake)) {}

  void push(int choice, const Output& output) {
    Arrival arrival{.choice = choice,
                    .token = output.token,
                    .prompt_scores = {output.prompt_scores.begin(), output.prompt_scores.end()},
                    .finish = output.finish,
                    .error = std::string(output.error)};
    if (output.score) arrival.score = *output.score;
    const std::lock_guard lock(mutex_);
    if (!wake_) return;
    arrivals_.push_back(std::move(arrival));
    if (arrivals_.size() == 1) wake_();
  }

  std::vector<Arrival> take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(arrivals_, {});
  }

  void close() {
    const std::lock_guard lock(mutex_);
    wake_ = nullptr;
  }

 private:
  std::mutex mutex_;
  std::function<void()> wake_;
  std::vector<Arrival> arrivals_;
};

struct Generation::Choice {
  std::optional<StreamDecoder> decoder;
  StopMatcher stops;
  ChoiceUpdate pending;
  int64_t generated = 0;
  bool ended = false;
};

Generation::Generation(const ServedModel& model, GenerationRequest request,
                       std::function<void()> wake)
    : model_(model),
      request_(std::move(request)),
      inbox_(std::make_shared<Inbox>(std::move(wake))) {
  check(request_, model_);
  Choice fresh{.stops = StopMatcher(request_.stop_strings, request_.include_stop_in_text)};
  if (model_.tokenizer) fresh.decoder.emplace(*model_.tokenizer, request_.skip_special_tokens);

  unfinished_ = request_.prompts.size() * request_.n;
  std::vector<Request> requests;
  for (int choice = 0; std::cmp_less(choice, unfinished_); ++choice) {
    choices_.emplace_back(fresh).pending.choice = choice;
    requests.push_back(engine_request(choice));
  }
  ids_ = model_.engine->submit_all(std::move(requests));
  on_shutdown_.emplace(model_.shutdown, [this] { cancel_unfinished(); });
}

Generation::~Generation() {
  inbox_->close();
  if (unfinished_ > 0) cancel_unfinished();
}

Request Generation::engine_request(int choice) const {
  Request request{
      .prompt = prompt_of(choice),
      .sampling = request_.sampling,
      .max_tokens = request_.max_tokens,
      .stop_token_ids = request_.stop_token_ids,
      .on_output = [inbox = inbox_, choice](const Output& output) { inbox->push(choice, output); }};
  request.sampling.choice = choice % request_.n;
  if (!request.max_tokens) {
    const int room = model_.max_model_len() - static_cast<int>(request.prompt.size());
    request.max_tokens = std::min(
        room, request_.default_max_tokens.value_or(model_.defaults.max_new_tokens.value_or(room)));
  }
  if (!request_.ignore_eos) {
    const std::vector<int32_t>& eos = model_.defaults.eos_token_ids;
    request.stop_token_ids.insert(request.stop_token_ids.end(), eos.begin(), eos.end());
  }
  return request;
}

bool Generation::advance() {
  for (Arrival& arrival : inbox_->take()) accept(arrival);
  return unfinished_ == 0;
}

void Generation::accept(Arrival& arrival) {
  Choice& choice = choices_[arrival.choice];
  if (choice.ended) return;  // The engine runs a little past a stop string.
  if (arrival.finish == FinishReason::kError) {
    throw StatusError(500, str("The engine failed: {}", arrival.error));
  }
  if (arrival.finish == FinishReason::kCancelled) {
    throw StatusError(503, "The server shut down before the answer was complete.");
  }

  ChoiceUpdate& update = choice.pending;
  if (!arrival.prompt_scores.empty()) update.prompt_scores = std::move(arrival.prompt_scores);
  if (arrival.token) update.tokens.push_back(*arrival.token);
  if (arrival.score) update.scores.push_back(*arrival.score);
  choice.generated += arrival.token.has_value();

  const bool stop_token = arrival.finish == FinishReason::kStop;
  if (choice.decoder) {
    const bool shown = arrival.token && (!stop_token || request_.include_stop_in_text);
    std::string text = shown ? choice.decoder->push(*arrival.token) : std::string();
    if (arrival.finish) text += choice.decoder->finish();
    if (const std::string* stop = choice.stops.push(text, update.text)) {
      model_.engine->cancel(ids_[arrival.choice]);
      return end(choice, {.cause = Ending::Cause::kStopString, .stop_string = *stop});
    }
  }

  if (!arrival.finish) return;
  if (!stop_token) return end(choice, {.cause = Ending::Cause::kLength});
  const bool requested = std::ranges::count(request_.stop_token_ids, *arrival.token) > 0;
  end(choice, {.cause = requested ? Ending::Cause::kStopToken : Ending::Cause::kEndOfSequence,
               .stop_token = *arrival.token});
}

void Generation::end(Choice& choice, Ending ending) {
  choice.stops.flush(choice.pending.text);
  choice.pending.ending = std::move(ending);
  choice.ended = true;
  --unfinished_;
}

// The engine ignores those that have finished.
void Generation::cancel_unfinished() {
  for (const RequestId id : ids_) model_.engine->cancel(id);
}

std::vector<ChoiceUpdate> Generation::take_updates() {
  std::vector<ChoiceUpdate> updates;
  for (Choice& choice : choices_) {
    ChoiceUpdate& pending = choice.pending;
    if (pending.tokens.empty() && !pending.ending) continue;
    updates.push_back(std::exchange(pending, {.choice = pending.choice, .first = false}));
  }
  return updates;
}

const std::vector<int32_t>& Generation::prompt_of(int choice) const {
  return request_.prompts[choice / request_.n];
}

Usage Generation::usage() const {
  Usage usage;
  for (const auto& prompt : request_.prompts) usage.prompt_tokens += std::ssize(prompt);
  for (const Choice& choice : choices_) usage.completion_tokens += choice.generated;
  return usage;
}

Usage Generation::usage_of(int choice) const {
  return {.prompt_tokens = std::ssize(prompt_of(choice)),
          .completion_tokens = choices_[choice].generated};
}

}  // namespace plait
