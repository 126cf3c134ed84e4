#include "trace/time/timeline.h"

#include "base/json.h"
#include "trace/place.h"

namespace plait::trace {
namespace {

// Beyond the host's thread ids, and apart for each rank.
constexpr int kFirstDeviceThread = 1 << 23;
constexpr std::array kTrackNames{"device: steps", "device: ops", "device: idle", "host"};

// Perfetto keeps process 0 for the kernel.
int process_of(int rank) { return rank + 1; }

std::string microseconds(int64_t ns) { return str("{}.{:03}", ns / 1000, ns % 1000); }

std::string naming(const char* what, int rank, int thread, std::string_view name) {
  return str(R"({{"ph":"M","name":"{}_name","pid":{},"tid":{},"args":{{"name":"{}"}}}})", what,
             process_of(rank), thread, name);
}

}  // namespace

Timeline::Timeline(const std::filesystem::path& path) : file_(path) {
  named_.emplace(0, 0);
  file_.append("[" + naming("process", 0, 0, "rank 0"));
}

std::string Timeline::time_of(int64_t ns) const {
  return microseconds(std::max(ns, start_ns_) - start_ns_);
}

// Names it in `text`, if it is new.
int Timeline::thread_of(const Span& span, std::string& text) {
  const auto track = static_cast<int>(span.track);
  const int thread =
      span.track == Track::kHost ? span.thread : kFirstDeviceThread + span.rank * 4 + track;
  if (named_.emplace(span.rank, 0).second)
    text += ",\n" + naming("process", span.rank, 0, str("rank {}", span.rank));
  if (named_.emplace(span.rank, thread).second)
    text += ",\n" + naming("thread", span.rank, thread, kTrackNames.at(track));
  return thread;
}

void Timeline::add_step(bool prefill, std::span<const Span> spans) {
  std::set<int> ranks;
  for (const Span& span : spans) {
    if (span.track == Track::kSteps) ranks.insert(span.rank);
  }
  for (const int rank : ranks) times_[{rank, !prefill}].add(spans, rank);
  add(spans);
}

void Timeline::add(std::span<const Span> spans) {
  std::string text;
  for (const Span& span : spans) {
    if (span.start_ns < start_ns_) continue;
    const int thread = thread_of(span, text);
    text += str(
        ",\n"
        R"({{"ph":"X","name":"{}","cat":"{}","pid":{},"tid":{},"ts":{},"dur":{})",
        span.name.view(), span.phase.view(), process_of(span.rank), thread, time_of(span.start_ns),
        microseconds(std::max<int64_t>(0, span.end_ns - span.start_ns)));
    if (span.track == Track::kSteps) text += str(R"(,"args":{{"step":{}}})", span.step);
    if (span.track == Track::kOps)
      text += str(R"(,"args":{{"step":{},"layer":"{}"}})", span.step, layer_name(span.layer));
    text += '}';
  }
  file_.append(text);
}

void Timeline::add(const Life& life) {
  std::string text;
  const auto event = [&](char kind, const char* name, int64_t ns, const std::string& more = {}) {
    text +=
        str(",\n"
            R"({{"ph":"{}","name":"{}","cat":"request","id":{},"pid":{},"tid":0,"ts":{}{}}})",
            kind, name, life.id, process_of(0), time_of(ns), more);
  };
  const Json about{{"request", life.id}, {"request_id", life.label}};
  event('b', "request", life.arrived_ns,
        R"(,"args":)" + about.dump(-1, ' ', false, Json::error_handler_t::replace));
  const std::array starts{life.arrived_ns, life.admitted_ns, life.first_token_ns, int64_t{0}};
  for (size_t i = 0; starts.at(i) != 0; ++i) {
    const char* stage = std::array{"queued", "prefill", "decode"}.at(i);
    event('b', stage, starts.at(i));
    event('e', stage, starts.at(i + 1) != 0 ? starts.at(i + 1) : life.ended_ns);
  }
  event('e', "request", life.ended_ns);
  file_.append(text);
}

std::vector<std::string> Timeline::close() {
  file_.append("]\n");
  std::vector summary{str("The timeline is in {}{}", file_.path().string(),
                          times_.empty() ? ", and has no steps" : "")};
  for (const auto& [key, times] : times_) {
    const auto table =
        times.table(str("Rank {}, {}", key.first, key.second ? "decode" : "prefill"));
    summary.insert(summary.end(), table.begin(), table.end());
  }
  return summary;
}

}  // namespace plait::trace
