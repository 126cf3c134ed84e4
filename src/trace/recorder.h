// Rank 0's end of all watching: it chooses what is watched, and keeps what the ranks report.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <set>

#include "base/json_fwd.h"
#include "trace/time/options.h"
#include "trace/time/timeline.h"
#include "trace/values/options.h"
#include "trace/watcher.h"

namespace plait::trace {

// Any thread may call it. Every rank's back end must have a Tracer and a Timer, as far as the
// options want them. Once it is made, a file that cannot be written costs only that file.
class Recorder {
 public:
  // `about` goes into the trace's header. Throws ConfigError.
  Recorder(TraceOptions trace, TimingOptions timing, const Json& about);
  ~Recorder();
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  // An engine starts. A trace can follow only one.
  void begin(const StepLimits& limits, bool pooling, bool offloads);
  // Returns whether the request is traced.
  bool admit(const SequenceSpec& spec, std::string_view label, int choice);
  // Completes plan.watch, whose `traced` has what `admit` said of each member.
  void choose(uint64_t step, StepPlan& plan);
  void take(uint64_t step, const StepPlan& plan, StepReport& report);
  void note(const Life& life);

  bool offers_timelines() const { return !timing_.folder.empty(); }
  // These throw RequestError if there is one already, or none. The first also throws ConfigError.
  void start_timeline();
  std::filesystem::path stop_timeline();

 private:
  struct Session {
    Timeline timeline;
    std::filesystem::path path;
    int64_t steps = 0;  // That have been planned since it began.
  };

  bool records_step(int64_t count) const;
  void write_records(std::string_view lines, uint64_t dumped_bytes = 0);
  void on_timeline(const std::function<void(Timeline&)>& write);
  void open_timeline(const std::filesystem::path& path);
  void close_timeline();

  const TraceOptions trace_;
  const TimingOptions timing_;
  std::shared_ptr<Json> header_;

  std::mutex mutex_;  // Guards all below.
  std::optional<PrivateFile> file_;
  uint64_t dumped_bytes_ = 0;
  std::optional<Session> session_;
  int sessions_ = 0;
  int64_t decode_steps_ = 0;
};

}  // namespace plait::trace
