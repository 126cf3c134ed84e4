#include "server/generation.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "base/format.h"
#include "server/limits.h"
#include "server/status_error.h"
#include "trace/span.h"

namespace plait {
namespace {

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

void check_totals(const GenerationRequest& request) {
  size_t listed = request.constraints.allowed_tokens.size();
  for (const auto& word : request.constraints.bad_words) listed += word.size();
  size_t tokens = 0;
  for (const auto& prompt : request.prompts) tokens += prompt.size() * request.n;
  require_at_most("prompt", tokens + listed * request.prompts.size() * request.n,
                  "tokens over all choices, with their allowed ids and bad words",
                  kMaxTokensOfAllChoices, "Split the request.");
  if (const std::optional<int> top = request.sampling.prompt_logprobs) {
    require_at_most("prompt_logprobs", tokens * (*top + 1), "entries over all choices",
                    kMaxPromptLogprobs, "Ask for fewer, or split the request.");
  }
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
  check_totals(request);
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
  std::vector<float> pooled;
  std::chrono::steady_clock::time_point admitted;
  int cached_tokens = 0;
  std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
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
                    .error = std::string(output.error),
                    .pooled = {output.pooled.begin(), output.pooled.end()},
                    .admitted = output.admitted,
                    .cached_tokens = output.cached_tokens};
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
  std::optional<AnswerText> text;  // With a tokenizer.
  ChoiceUpdate pending;
  AnswerRecord record;
  int cached_tokens = 0;
  bool ended = false;
};

Generation::Generation(const ServedModel& model, GenerationRequest request,
                       std::function<void()> wake)
    : model_(model),
      request_(std::move(request)),
      inbox_(std::make_shared<Inbox>(std::move(wake))) {
  check(request_, model_);
  const StopMatcher stops(request_.stop_strings, request_.include_stop_in_text);

  unfinished_ = request_.prompts.size() * request_.n;
  std::vector<Request> requests;
  for (int choice = 0; std::cmp_less(choice, unfinished_); ++choice) {
    Choice& added = choices_.emplace_back();
    added.pending.choice = choice;
    added.record.prompt_tokens = std::ssize(prompt_of(choice));
    if (model_.tokenizer) {
      added.text.emplace(StreamDecoder(*model_.tokenizer, request_.skip_special_tokens), stops,
                         request_.parsing);
    }
    requests.push_back(engine_request(choice));
  }
  ids_ = model_.engine->submit_all(std::move(requests));
  on_shutdown_.emplace(model_.shutdown, [this] { cancel_unfinished(); });
}

Generation::~Generation() {
  inbox_->close();
  if (unfinished_ > 0) cancel_unfinished();
  for (size_t i = 0; i < unfinished_; ++i) model_.metrics->on_abort();
}

Request Generation::engine_request(int choice) const {
  Request request{
      .prompt = prompt_of(choice),
      .sampling = request_.sampling,
      .max_tokens = request_.max_tokens,
      .stop_token_ids = request_.stop_token_ids,
      .on_output = [inbox = inbox_, choice](const Output& output) { inbox->push(choice, output); },
      .constraints = request_.constraints,
      .pooling = request_.pooling,
      .priority = request_.priority,
      .cache_salt = request_.cache_salt,
      .boundaries = request_.boundaries,
      .label = request_.label};
  request.sampling.choice = choice % request_.n;
  if (!request.max_tokens) {
    const int room = model_.max_model_len() - static_cast<int>(request.prompt.size());
    request.max_tokens = std::min(
        room, request_.default_max_tokens.value_or(model_.defaults.max_new_tokens.value_or(room)));
  }
  if (request_.constraints.min_tokens > *request.max_tokens) {
    throw RequestError(str("`min_tokens` is {}, but the answer can have only {} tokens. Lower it, "
                           "or raise max_tokens.",
                           request_.constraints.min_tokens, *request.max_tokens),
                       "min_tokens");
  }
  if (!request_.ignore_eos) {
    const std::vector<int32_t>& eos = model_.defaults.eos_token_ids;
    request.stop_token_ids.insert(request.stop_token_ids.end(), eos.begin(), eos.end());
  }
  return request;
}

bool Generation::advance() {
  const trace::HostSpan span("detokenise");
  for (Arrival& arrival : inbox_->take()) accept(arrival);
  return unfinished_ == 0;
}

void Generation::accept(Arrival& arrival) {
  Choice& choice = choices_[arrival.choice];
  if (choice.ended) return;  // The engine runs a little past a stop string.
  if (arrival.finish == FinishReason::kError) {
    throw StatusError(500, str("The answer failed: {}", arrival.error));
  }
  if (arrival.finish == FinishReason::kCancelled) {
    throw StatusError(503, "The server shut down before the answer was complete.");
  }

  ChoiceUpdate& update = choice.pending;
  if (!arrival.prompt_scores.empty()) update.prompt_scores = std::move(arrival.prompt_scores);
  if (arrival.token) update.tokens.push_back(*arrival.token);
  if (arrival.score) update.scores.push_back(*arrival.score);
  update.pooled = std::move(arrival.pooled);
  choice.cached_tokens = arrival.cached_tokens;
  record_time(choice, arrival);

  std::optional<Ending> ending = choice.text ? read_text(choice, arrival) : std::nullopt;
  if (ending) model_.engine->cancel(ids_[arrival.choice]);
  if (!ending && arrival.finish == FinishReason::kLength)
    ending = {.cause = Ending::Cause::kLength};
  if (!ending && arrival.finish == FinishReason::kStop) {
    const bool requested = std::ranges::count(request_.stop_token_ids, *arrival.token) > 0;
    ending = {.cause = requested ? Ending::Cause::kStopToken : Ending::Cause::kEndOfSequence,
              .stop_token = *arrival.token};
  }
  if (ending) end(choice, std::move(*ending));
}

// Gives an ending if the text has reached one.
std::optional<Ending> Generation::read_text(Choice& choice, const Arrival& arrival) {
  AnswerText& text = *choice.text;
  std::vector<Part>& parts = choice.pending.parts;
  const bool shown =
      arrival.token && (arrival.finish != FinishReason::kStop || request_.include_stop_in_text);
  const bool may_stop = choice.record.generated_tokens > request_.constraints.min_tokens;
  const std::string* stop = shown ? text.push(*arrival.token, may_stop, parts) : nullptr;
  const bool has_its_call = request_.parsing.single_call && text.has_called();
  if (stop || has_its_call || arrival.finish) stop = text.finish(parts);
  if (stop) return Ending{.cause = Ending::Cause::kStopString, .stop_string = *stop};
  return has_its_call ? std::optional(Ending{.cause = Ending::Cause::kEndOfSequence})
                      : std::nullopt;
}

void Generation::record_time(Choice& choice, const Arrival& arrival) {
  const auto seconds = [&](auto time) {
    return std::chrono::duration<double>(time - arrived_).count();
  };
  AnswerRecord& record = choice.record;
  const double now = seconds(arrival.time);
  if (record.generated_tokens == 0) {
    record.admitted = seconds(arrival.admitted);
    record.first_token = now;
    model_.metrics->on_first_token(now);
  } else {
    model_.metrics->on_later_token(now - record.last_token);
  }
  record.last_token = now;
  record.generated_tokens += arrival.token.has_value();
}

void Generation::end(Choice& choice, Ending ending) {
  const bool cut_short = ending.cause == Ending::Cause::kLength;
  ending.called = !cut_short && choice.text && choice.text->has_called();
  choice.record.finish_reason = cut_short ? "length" : "stop";
  model_.metrics->on_end(choice.record);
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
  for (int choice = 0; choice < std::ssize(choices_); ++choice) {
    const Usage own = usage_of(choice);
    usage.completion_tokens += own.completion_tokens;
    usage.reasoning_tokens += own.reasoning_tokens;
    if (choice % request_.n == 0) usage.cached_tokens += own.cached_tokens;
  }
  return usage;
}

Usage Generation::usage_of(int choice) const {
  const Choice& own = choices_[choice];
  return {own.record.prompt_tokens, own.record.generated_tokens,
          own.text ? own.text->reasoning_tokens() : 0, own.cached_tokens};
}

}  // namespace plait
