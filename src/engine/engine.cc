#include "engine/engine.h"

#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/format.h"
#include "base/hash.h"
#include "base/log.h"
#include "engine/fit.h"
#include "engine/outlets.h"
#include "engine/replica.h"
#include "engine/router.h"

namespace plait {
namespace {

uint64_t random_seed() {
  uint64_t seed = 0;
  PLAIT_CHECK(getentropy(&seed, sizeof(seed)) == 0);
  return seed;
}

// The length at which the request ends.
int checked_max_length(const Request& request, int max_model_len) {
  const auto prompt = static_cast<int64_t>(request.prompt.size());
  if (prompt == 0) throw RequestError("The prompt is empty. Give at least one token.", "prompt");
  const int least_output = request.max_tokens.value_or(1);
  if (least_output < 0) {
    throw RequestError(str("max_tokens must be at least 0, but it is {}.", least_output),
                       "max_tokens");
  }
  if (prompt + least_output > max_model_len) {
    // Clients look for the first sentence, which is OpenAI's, to know when to shorten a history.
    const bool prompt_fits = prompt < max_model_len;
    throw RequestError(
        str("This model's maximum context length is {} tokens. The request has {} input tokens "
            "and asks for {} output tokens. Shorten the prompt{}.",
            max_model_len, prompt, least_output,
            prompt_fits ? str(", or lower max_tokens to {}", max_model_len - prompt) : ""),
        prompt_fits ? "max_tokens" : "prompt");
  }
  return request.max_tokens ? static_cast<int>(prompt) + least_output : max_model_len;
}

// The first few, which have one prompt and one scope.
std::span<Arrival> first_twins(std::span<Arrival> arrivals) {
  const SequenceSpec& first = arrivals.front().spec;
  return {arrivals.begin(),
          std::find_if(arrivals.begin() + 1, arrivals.end(), [&](const Arrival& other) {
            return other.spec.cache_scope != first.cache_scope || other.spec.prompt != first.prompt;
          })};
}

// Without a prefix cache, only neighbours with one prompt share work, in a scope of their own.
void share_only_among(std::span<Arrival> twins) {
  for (Arrival& twin : twins) {
    twin.spec.cache_scope =
        twins.size() > 1 ? std::optional(std::to_string(twins.front().spec.id)) : std::nullopt;
    twin.spec.boundaries.clear();
  }
}

}  // namespace

EngineStats& EngineStats::operator+=(const EngineStats& other) {
  using S = EngineStats;
  for (const auto count :
       {&S::running, &S::waiting, &S::used_blocks, &S::cached_blocks, &S::offloaded_blocks})
    this->*count += other.*count;
  for (const auto total :
       {&S::steps, &S::prompt_tokens, &S::cached_tokens, &S::generated_tokens, &S::preemptions,
        &S::restored_blocks, &S::rows, &S::draft_rounds, &S::drafts})
    this->*total += other.*total;
  std::ranges::transform(steps_by_rows, other.steps_by_rows, steps_by_rows.begin(), std::plus());
  std::ranges::transform(accepted_drafts, other.accepted_drafts, accepted_drafts.begin(),
                         std::plus());
  return *this;
}

class Engine::Impl {
 public:
  Impl(Backend& backend, const Model& model, const EngineOptions& options,
       const StepCallback& on_step, Ranks* ranks, trace::Recorder* recorder)
      : fit_(fit_all(backend, model, options, ranks)),
        ranks_(ranks),
        vocabulary_(model.info().vocabulary),
        pooling_(options.pooling),
        has_head_(model.info().has_head),
        processed_(is_processed(options.logprobs_mode)),
        caches_(options.enable_prefix_caching),
        prioritizes_(options.scheduling_policy == SchedulingPolicy::kPriority),
        seed_(options.seed ? *options.seed : random_seed()),
        router_(fit_.engine.replicas, fit_.memory.blocks) {
    if (recorder != nullptr)
      recorder->begin(fit_.limits, options.pooling, fit_.cache.host_blocks > 0);
    const auto on_failure = [this](const std::string& reason) {
      if (fail(reason) && ranks_ != nullptr) ranks_->fail(reason);
    };
    for (int index = 0; index < fit_.engine.replicas; ++index) {
      replicas_.push_back(std::make_unique<Replica>(backend, model, fit_, options, on_step, ranks,
                                                    recorder, index, on_failure));
    }
    fit_.memory.graphs = replicas_.front()->graphs();
    if (ranks != nullptr) ranks->on_fault([this](const std::string& reason) { fail(reason); });
  }

  void stop() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    for (const auto& replica : replicas_) replica->stop();
    if (ranks_ != nullptr) ranks_->on_fault({});
  }

  std::vector<RequestId> submit(std::vector<Request> requests) {
    std::vector<Arrival> arrivals;
    arrivals.reserve(requests.size());
    for (Request& request : requests) arrivals.push_back(prepare(request));
    std::vector<RequestId> ids;
    const std::lock_guard lock(mutex_);
    if (failure_) throw Error(str("The engine has failed, and needs a restart: {}", *failure_));
    if (stopping_) throw Error("The engine is shutting down.");
    require_room(static_cast<int>(arrivals.size()));
    for (size_t i = 0; i < arrivals.size(); ++i) {
      SequenceSpec& spec = arrivals[i].spec;
      spec.id = ids.emplace_back(++last_id_);
      spec.settings = sampler_settings(requests[i].sampling, keyed_bits(seed_, spec.id));
      arrivals[i].on_output = outlets_.open(spec.id, std::move(arrivals[i].on_output));
    }
    hand_out(arrivals);
    return ids;
  }

  void cancel(RequestId id) {
    for (const auto& replica : replicas_) replica->cancel(id);
  }

  void reset_prefix_cache() {
    const std::lock_guard lock(mutex_);
    router_.forget();
    for (const auto& replica : replicas_) replica->reset_prefix_cache();
  }

  const EngineLimits& limits() const { return fit_.engine; }
  const MemoryReport& memory() const { return fit_.memory; }

  EngineStats stats() const {
    EngineStats all;
    for (const auto& replica : replicas_) all += replica->stats();
    return all;
  }

  std::optional<std::string> failure() const {
    const std::lock_guard lock(mutex_);
    return failure_;
  }

 private:
  void hand_out(std::span<Arrival> arrivals) {
    std::vector<std::vector<Arrival>> shares(replicas_.size());
    std::vector<int> loads;
    for (const auto& replica : replicas_) {
      const EngineStats stats = replica->stats();
      loads.push_back(stats.running + stats.waiting);
    }
    while (!arrivals.empty()) {
      const std::span twins = first_twins(arrivals);
      if (!caches_) share_only_among(twins);
      const int replica = loads.size() > 1 ? router_.route(twins.front().spec, loads) : 0;
      loads[replica] += static_cast<int>(twins.size());
      std::ranges::move(twins, std::back_inserter(shares[replica]));
      arrivals = arrivals.subspan(twins.size());
    }
    for (size_t i = 0; i < shares.size(); ++i) replicas_[i]->add(std::move(shares[i]));
  }

  void require_room(int requests) const {
    const int most = limits().max_num_queued_reqs;
    if (requests > most) {
      throw RequestError(
          str("The request asks for {} answers, and the queue holds {}. Split it, or "
              "raise --max-num-queued-reqs.",
              requests, most),
          "n");
    }
    if (outlets_.count() > most - requests) {
      throw BusyError(
          str("The queue is full, with {} requests waiting or running. Try again "
              "shortly.",
              outlets_.count()));
    }
  }

  // Moves out of the request all but its sampling settings.
  Arrival prepare(Request& request) const {
    PLAIT_CHECK(request.on_output != nullptr);
    validate(request.sampling);
    const int max_length = checked_max_length(request, limits().max_model_len);
    require_tokens("prompt", request.prompt, vocabulary_);
    require_tokens("stop_token_ids", request.stop_token_ids, vocabulary_);
    require_tokens("logprob_token_ids", request.sampling.logprob_tokens, vocabulary_);
    validate(request.constraints, request.stop_token_ids, vocabulary_);
    if (request.pooling == Pooling::kNone && !has_head_) {
      throw RequestError("This model has no head, and so gives only embeddings.", "model");
    }
    if (request.pooling != Pooling::kNone &&
        (!pooling_ || request.max_tokens != 0 || request.sampling.prompt_logprobs)) {
      throw RequestError("Pooling needs --runner pooling, and a request for nothing else.",
                         "pooling");
    }
    if (request.priority != 0 && !prioritizes_) {
      throw RequestError("A priority other than 0 needs --scheduling-policy priority.", "priority");
    }

    Arrival arrival{.on_output = std::move(request.on_output),
                    .label = std::move(request.label),
                    .choice = request.sampling.choice};
    const SamplingParams& sampling = request.sampling;
    if (request.constraints.any() || sampling.penalizes() || (processed_ && sampling.logprobs)) {
      arrival.steerer =
          std::make_unique<Steerer>(sampling, std::move(request.constraints),
                                    request.stop_token_ids, request.prompt.size(), vocabulary_);
    }
    arrival.spec = {.prompt = std::move(request.prompt),
                    .max_length = max_length,
                    .stop_tokens = std::move(request.stop_token_ids),
                    .steered = arrival.steerer != nullptr,
                    .pooling = request.pooling,
                    .priority = request.priority,
                    .cache_scope = std::move(request.cache_salt),
                    .boundaries = std::move(request.boundaries)};
    return arrival;
  }

  // From any thread. True for the first failure.
  bool fail(const std::string& reason) {
    std::unique_lock lock(mutex_);
    const bool first = !failure_;
    if (first) {
      log_error("The engine has stopped: {}", reason);
      failure_ = reason;
      for (const auto& replica : replicas_) replica->halt(reason);
    }
    const std::string first_reason = *failure_;
    lock.unlock();
    outlets_.fail_all(first_reason);
    return first;
  }

  Fit fit_;
  Ranks* const ranks_;
  const int vocabulary_;
  const bool pooling_;
  const bool has_head_;
  const bool processed_;
  const bool caches_;
  const bool prioritizes_;
  const uint64_t seed_;
  Outlets outlets_;

  mutable std::mutex mutex_;  // Guards the next four, and is never held during a callback.
  Router router_;
  RequestId last_id_ = 0;
  std::optional<std::string> failure_;
  bool stopping_ = false;

  std::vector<std::unique_ptr<Replica>> replicas_;  // Last, because their threads use the rest.
};

Engine::Engine(Backend& backend, const Model& model, const EngineOptions& options,
               const StepCallback& on_step, Ranks* ranks, trace::Recorder* recorder)
    : impl_(std::make_unique<Impl>(backend, model, options, on_step, ranks, recorder)) {}

// The last callbacks may still call this engine, so its thread ends before any member does.
Engine::~Engine() { impl_->stop(); }

RequestId Engine::submit(Request request) {
  std::vector<Request> one;
  one.push_back(std::move(request));
  return impl_->submit(std::move(one)).front();
}

std::vector<RequestId> Engine::submit_all(std::vector<Request> requests) {
  return impl_->submit(std::move(requests));
}

void Engine::cancel(RequestId id) { impl_->cancel(id); }
void Engine::reset_prefix_cache() { impl_->reset_prefix_cache(); }
const EngineLimits& Engine::limits() const { return impl_->limits(); }
const MemoryReport& Engine::memory() const { return impl_->memory(); }
EngineStats Engine::stats() const { return impl_->stats(); }
std::optional<std::string> Engine::failure() const { return impl_->failure(); }

}  // namespace plait
