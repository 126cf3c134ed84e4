#include "cli/bench_ranks.h"

#include <array>

#include "base/format.h"
#include "engine/follower.h"

namespace plait::bench {
namespace {

constexpr std::array kActivities{Activity::kKernels, Activity::kAllReduce, Activity::kGather,
                                 Activity::kCombine, Activity::kHandOver};

// A line for prefill and one for decode, each empty if there was no such step.
Message summarize(const Profile& profile, int rank) {
  Message lines;
  for (const PhaseProfile* phase : {&profile.prefill, &profile.decode}) {
    std::string line = str("    {:>6}", rank);
    double sent = 0;
    for (const Activity activity : kActivities)
      line += str(" {:>10.3f}", phase->seconds_of(activity) / phase->steps * 1e3);
    for (const OpProfile& op : phase->ops)
      sent += op.activity == Activity::kKernels ? 0 : op.cost.bytes();
    lines.put(phase->steps > 0 ? str("{} {:>10.3f}\n", line, sent / phase->steps / 1e6) : "");
  }
  return lines;
}

}  // namespace

void follow_one_engine(Backend& backend, const Model& model, Ranks& ranks) {
  const auto profiled = ranks.broadcast({}).take<Workload>();
  if (profiled.streams == 0) return follow(backend, model, ranks);
  Profiler profiler = make_profiler(backend, profiled);
  follow(profiler, model, ranks);
  ranks.gather(summarize(profiler.finish(), ranks.rank()));
}

std::string report_ranks(Ranks& ranks, const Profile& own) {
  std::vector<Message> all = ranks.gather(summarize(own, 0));
  std::string text;
  for (const char* phase : {"Prefill", "Decode"}) {
    std::string lines;
    for (Message& message : all) lines += message.take<std::string>();
    if (lines.empty()) continue;
    text += str("  {} by rank, in ms a step. Exchanges include the wait for other ranks\n", phase);
    text +=
        "      rank    kernels all-reduce     gather    combine  hand-over    MB sent\n" + lines;
  }
  return text;
}

}  // namespace plait::bench
