#include "trace/time/phase_times.h"

#include "base/format.h"

namespace plait::trace {
namespace {

template <typename Sums>
auto longest_first(const Sums& sums) {
  std::vector<std::pair<std::string_view, int64_t>> sorted(sums.begin(), sums.end());
  std::ranges::stable_sort(sorted, std::greater(), [](const auto& sum) { return sum.second; });
  return sorted;
}

}  // namespace

void PhaseTimes::add(std::span<const Span> spans, int rank) {
  ++steps_;
  for (const Span& span : spans) {
    if (span.rank != rank) continue;
    const int64_t ns = span.end_ns - span.start_ns;
    if (span.track == Track::kSteps) step_ns_ += ns;
    if (span.track == Track::kIdle) idle_ns_ += ns;
    if (span.track == Track::kOps) op_ns_ += ns;
    if (span.track == Track::kOps || span.track == Track::kHost)
      (span.track == Track::kOps ? device_ : host_)[std::string(span.phase.view())] += ns;
  }
}

std::string PhaseTimes::line() const {
  const auto list = [&](const Sums& sums) {
    std::string text;
    for (const auto& [phase, ns] : longest_first(sums))
      text += str("{}{} {:.2f}", text.empty() ? "" : ", ", phase, ms(ns));
    return text;
  };
  return str("{:.2f} ms on the device ({}), idle {:.2f}; on the host {}", ms(step_ns_),
             list(device_), ms(idle_ns_), list(host_));
}

std::vector<std::string> PhaseTimes::table(std::string_view title) const {
  const auto share = [&](int64_t ns) {
    return 100.0 * static_cast<double>(ns) / std::max<int64_t>(step_ns_, 1);
  };
  std::vector lines{str("  {}: {} steps of {:.3f} ms, {:.1f}% of that in ops", title, steps_,
                        ms(step_ns_), share(op_ns_))};
  const auto row = [&](const char* where, std::string_view phase, int64_t ns) {
    lines.push_back(str("    {:<7}{:<20}{:>10.3f} ms {:>6.1f}%", where, phase, ms(ns), share(ns)));
  };
  for (const auto& [phase, ns] : longest_first(device_)) row("device", phase, ns);
  row("device", "idle", idle_ns_);
  for (const auto& [phase, ns] : longest_first(host_)) row("host", phase, ns);
  return lines;
}

}  // namespace plait::trace
