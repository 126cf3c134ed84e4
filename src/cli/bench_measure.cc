#include "cli/bench_measure.h"

#include <chrono>
#include <condition_variable>
#include <limits>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/hash.h"
#include "parallel/ranks.h"

namespace plait::bench {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kInspectedSteadySteps = 8;
constexpr int kMostRuns = 5;
constexpr double kEnoughSeconds = 1;

double seconds_between(Clock::time_point from, Clock::time_point to) {
  return std::chrono::duration<double>(to - from).count();
}

// An engine, and a log of its steps.
class Driver {
 public:
  struct Step {
    StepRecord record;
    double seconds = 0;  // By the host's clock, since the step before or the submission.
  };

  Driver(const Subject& subject, const Workload& workload, bool profiled = false)
      : workload_(workload),
        vocabulary_(subject.model.info().vocabulary),
        engine_(subject.start_engine([this](const StepRecord& record) { on_step(record); },
                                     profiled ? workload : Workload())) {}

  const Engine& engine() const { return engine_; }

  // Returns when all streams have ended, or early after so many steady steps.
  std::vector<Step> run(uint64_t key, int steady_steps = std::numeric_limits<int>::max()) {
    std::vector<Request> requests;
    requests.reserve(workload_.streams);
    for (int i = 0; i < workload_.streams; ++i) requests.push_back(request(keyed_bits(key, i)));

    std::unique_lock lock(mutex_);
    streams_left_ = workload_.streams;
    steady_steps_left_ = steady_steps;
    last_time_ = Clock::now();
    engine_.submit_all(std::move(requests));
    done_.wait(lock, [&] { return streams_left_ == 0 || steady_steps_left_ <= 0; });
    if (const auto failure = engine_.failure()) throw DeviceError(*failure);
    return std::exchange(steps_, {});
  }

 private:
  Request request(uint64_t key) {
    Request request{.sampling = kSampling, .max_tokens = workload_.output_tokens};
    request.sampling.seed = key;
    for (int i = 0; i < workload_.input_tokens; ++i) {
      request.prompt.push_back(static_cast<int32_t>(keyed_bits(key, i) % vocabulary_));
    }
    request.on_output = [this](const Output& output) {
      if (!output.finish) return;
      const std::lock_guard lock(mutex_);
      if (--streams_left_ == 0) done_.notify_one();
    };
    return request;
  }

  void on_step(const StepRecord& record) {
    const auto now = Clock::now();
    const std::lock_guard lock(mutex_);
    steps_.push_back({record, seconds_between(std::exchange(last_time_, now), now)});
    if (workload_.is_steady(record.shape) && --steady_steps_left_ == 0) done_.notify_one();
  }

  Workload workload_;
  int vocabulary_;
  std::mutex mutex_;
  std::condition_variable done_;
  int streams_left_ = 0;
  int steady_steps_left_ = 0;
  Clock::time_point last_time_;
  std::vector<Step> steps_;
  Engine engine_;  // Last, because its callbacks use the rest.
};

bool has_prompts(const StepShape& shape) { return shape.generating_seqs < shape.seqs; }

// Accepts the first `prompt_steps` steps with prompts and the first `steady_steps` steady ones.
std::function<bool(const StepShape&)> first_steps(const Workload& workload, int prompt_steps,
                                                  int steady_steps) {
  return [=](const StepShape& shape) mutable {
    if (has_prompts(shape)) return prompt_steps-- > 0;
    return workload.is_steady(shape) && steady_steps-- > 0;
  };
}

void run_watched(Backend& watcher, const Subject& subject, const Workload& workload,
                 bool profiled) {
  Subject watched{watcher, subject.model, subject.options, subject.ranks};
  watched.options.enforce_eager = true;
  watched.options.adaptive_drafts = false;
  Driver(watched, workload, profiled).run(0, kInspectedSteadySteps * workload.ways);
}

}  // namespace

Engine Subject::start_engine(const StepCallback& on_step, const Workload& profiled) const {
  if (ranks != nullptr) ranks->broadcast(Message::of(profiled));
  return {backend, model, options, on_step, ranks, recorder};
}

Profiler make_profiler(Backend& backend, const Workload& workload) {
  return {backend, first_steps(workload, std::numeric_limits<int>::max(), kInspectedSteadySteps)};
}

Timing time_workload(const Subject& subject, const Workload& workload) {
  const auto launch = Clock::now();
  Driver driver(subject, workload);
  const auto start = Clock::now();
  Timing timing{.startup_seconds = seconds_between(launch, start),
                .memory = driver.engine().memory()};
  while (timing.runs < kMostRuns && seconds_between(start, Clock::now()) < kEnoughSeconds) {
    double elapsed = 0;
    double prefill = 0;
    for (const auto& [record, seconds] : driver.run(timing.runs++)) {
      elapsed += seconds;
      if (has_prompts(record.shape)) prefill = elapsed;
      if (!workload.is_steady(record.shape)) continue;
      timing.steady_steps += 1;
      timing.steady_seconds += seconds;
      timing.work_seconds += record.seconds;
      timing.gap_seconds += record.gap_seconds;
      Timing::Part& part = timing.by_depth[record.shape.depth];
      part = {part.steps + 1, part.tokens + record.tokens, part.seconds + seconds};
    }
    timing.prefill_seconds += prefill;
  }
  timing.preemptions = driver.engine().stats().preemptions;
  return timing;
}

Inspection inspect_workload(const Subject& subject, const Workload& workload) {
  Profiler profiler = make_profiler(subject.backend, workload);
  ActivationCheck check(profiler, first_steps(workload, 1, 1));
  run_watched(check, subject, workload, false);
  return {profiler.finish(), check.report()};
}

Profile profile_workload(const Subject& subject, const Workload& workload) {
  Profiler profiler = make_profiler(subject.backend, workload);
  run_watched(profiler, subject, workload, true);
  return profiler.finish();
}

std::optional<double> measure_graph_overhead_seconds(Backend& backend) {
  constexpr int kReplays = 64;
  constexpr int kWidth = 128;
  constexpr size_t kRowBytes = kWidth * size_of(DType::kBF16);
  Device& device = backend.device();
  const Buffer zeros = device.allocate(2 * kRowBytes);
  device.fill(zeros.get(), 0, 2 * kRowBytes);
  const Tensor rows = Tensor::dense(zeros.get(), DType::kBF16, 2, kWidth);
  const auto graph = device.capture([&backend, rows] {
    backend.gather_rows(
        {.x = rows.row_range(0, 1), .rows = rows.row<int32_t>(), .out = rows.row_range(1, 1)});
  });
  if (!graph) return std::nullopt;
  graph->replay();

  std::vector<std::unique_ptr<Event>> events(2 * kReplays);
  for (auto& event : events) event = device.make_event();
  HeadStart head_start(device);
  head_start.give();
  for (size_t i = 0; i < events.size(); i += 2) {
    events[i]->record();
    graph->replay();
    events[i + 1]->record();
  }
  device.synchronize();
  double seconds = 0;
  for (size_t i = 0; i < events.size(); i += 2) seconds += events[i + 1]->seconds_since(*events[i]);
  return seconds / kReplays;
}

}  // namespace plait::bench
