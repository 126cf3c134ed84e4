#include "engine/engine.h"

#include <unistd.h>

#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/format.h"
#include "base/hash.h"
#include "base/log.h"
#include "engine/fit.h"
#include "engine/step_loop.h"

namespace plait {
namespace {

uint64_t random_seed() {
  uint64_t seed = 0;
  PLAIT_CHECK(getentropy(&seed, sizeof(seed)) == 0);
  return seed;
}

void require_tokens(const std::string& field, std::span<const int32_t> tokens, int vocabulary) {
  for (const int32_t token : tokens) {
    if (token >= 0 && token < vocabulary) continue;
    throw RequestError(str("Token id {} in {} is out of the model's vocabulary, which is 0 to {}.",
                           token, field, vocabulary - 1),
                       field);
  }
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

}  // namespace

class Engine::Impl {
 public:
  Impl(Backend& backend, const Model& model, const EngineOptions& options, StepCallback on_step)
      : fit_(fit_to_device(backend, model, options)),
        limits_{fit_.limits.length, fit_.limits.seqs, fit_.limits.rows},
        vocabulary_(model.info().vocabulary),
        seed_(options.seed ? *options.seed : random_seed()),
        loop_(backend, model, fit_, !options.enforce_eager, std::move(on_step)) {
    fit_.memory.graphs = loop_.graphs();
    thread_ = std::thread([this] { run(); });
  }

  void stop() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

  std::vector<RequestId> submit(std::vector<Request> requests) {
    std::vector<int> max_lengths;
    for (const Request& request : requests) {
      PLAIT_CHECK(request.on_output != nullptr);
      validate(request.sampling);
      max_lengths.push_back(checked_max_length(request, limits_.max_model_len));
      require_tokens("prompt", request.prompt, vocabulary_);
      require_tokens("stop_token_ids", request.stop_token_ids, vocabulary_);
    }
    std::vector<RequestId> ids;
    const std::lock_guard lock(mutex_);
    if (failure_) throw Error(str("The engine has failed, and needs a restart: {}", *failure_));
    if (stopping_) throw Error("The engine is shutting down.");
    for (size_t i = 0; i < requests.size(); ++i) {
      Request& request = requests[i];
      const RequestId id = ids.emplace_back(++last_id_);
      inbox_.arrivals.push_back(
          {{.id = id,
            .prompt = std::move(request.prompt),
            .max_length = max_lengths[i],
            .stop_tokens = std::move(request.stop_token_ids),
            .settings = sampler_settings(request.sampling, keyed_bits(seed_, id))},
           std::move(request.on_output)});
      ++stats_.waiting;
    }
    wake_.notify_one();
    return ids;
  }

  void cancel(RequestId id) {
    const std::lock_guard lock(mutex_);
    if (failure_) return;
    inbox_.cancels.push_back(id);
    wake_.notify_one();
  }

  const EngineLimits& limits() const { return limits_; }
  const MemoryReport& memory() const { return fit_.memory; }

  EngineStats stats() const {
    const std::lock_guard lock(mutex_);
    return stats_;
  }

  std::optional<std::string> failure() const {
    const std::lock_guard lock(mutex_);
    return failure_;
  }

 private:
  struct Arrival {
    SequenceSpec spec;
    OutputCallback on_output;
  };

  struct Inbox {
    std::vector<Arrival> arrivals;
    std::vector<RequestId> cancels;
  };

  void run() {
    try {
      while (read_inbox()) {
        if (!loop_.idle()) loop_.advance();
        publish_stats();  // First, so that whoever has seen an output finds it counted.
        loop_.deliver();
      }
      loop_.abandon(FinishReason::kCancelled, {});
    } catch (const std::exception& error) {
      fail(error.what());
    }
  }

  // Sleeps while there is nothing to do. False when it is time to stop.
  bool read_inbox() {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] {
      return stopping_ || !loop_.idle() || !inbox_.arrivals.empty() || !inbox_.cancels.empty();
    });
    Inbox inbox = std::exchange(inbox_, {});
    const bool stopping = stopping_;
    lock.unlock();
    for (auto& [spec, on_output] : inbox.arrivals) loop_.add(std::move(spec), std::move(on_output));
    for (const RequestId id : inbox.cancels) loop_.cancel(id);
    return !stopping;
  }

  void publish_stats() {
    const std::lock_guard lock(mutex_);
    stats_ = loop_.stats();
    stats_.waiting += static_cast<int>(inbox_.arrivals.size());
  }

  void fail(const std::string& reason) {
    log_error("The engine has stopped: {}", reason);
    std::unique_lock lock(mutex_);
    failure_ = reason;
    stats_.running = stats_.waiting = stats_.used_blocks = 0;
    const Inbox inbox = std::exchange(inbox_, {});
    lock.unlock();
    loop_.abandon(FinishReason::kError, reason);
    for (const Arrival& arrival : inbox.arrivals) {
      arrival.on_output({.finish = FinishReason::kError, .error = reason});
    }
  }

  Fit fit_;
  const EngineLimits limits_;
  const int vocabulary_;
  const uint64_t seed_;
  StepLoop loop_;  // Only the thread touches it.
  std::thread thread_;

  mutable std::mutex mutex_;  // Guards all below, and is never held during a step or a callback.
  std::condition_variable wake_;
  Inbox inbox_;
  RequestId last_id_ = 0;
  EngineStats stats_;
  std::optional<std::string> failure_;
  bool stopping_ = false;
};

Engine::Engine(Backend& backend, const Model& model, const EngineOptions& options,
               StepCallback on_step)
    : impl_(std::make_unique<Impl>(backend, model, options, std::move(on_step))) {}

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
const EngineLimits& Engine::limits() const { return impl_->limits(); }
const MemoryReport& Engine::memory() const { return impl_->memory(); }
EngineStats Engine::stats() const { return impl_->stats(); }
std::optional<std::string> Engine::failure() const { return impl_->failure(); }

}  // namespace plait
