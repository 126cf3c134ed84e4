#include "cli/bench_report.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "base/format.h"

namespace plait::bench {
namespace {

std::string line(std::string_view name, const std::string& text) {
  return str("  {:<12} {}\n", name, text);
}

std::string counted(int64_t count, std::string_view noun) {
  return str("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string prefill_line(const Workload& workload, const Timing& timing, const PhaseProfile& counts,
                         const DeviceLimits& device) {
  const double tokens = static_cast<double>(workload.streams) * workload.input_tokens;
  const double seconds = timing.prefill_seconds / timing.runs;
  const Cost cost = counts.total().cost;
  return line("prefill", str("{:.1f} tokens/s in {:.1f} ms, at {:.4g} TFLOP/s; memory limit {:.0f}",
                             tokens / seconds, seconds * 1e3, cost.flops / seconds / 1e12,
                             tokens * device.read_bytes_per_second / cost.stored_bytes()));
}

std::string decode_lines(const Workload& workload, const Timing& timing, const PhaseProfile& counts,
                         const DeviceLimits& device) {
  const double steps = static_cast<double>(timing.steady_steps) / timing.runs;
  const double seconds = timing.steady_seconds / timing.steady_steps;
  const Cost cost = counts.total().cost;
  // Only the first steps were counted, and each later one has a token more in every context.
  const double context = static_cast<double>(counts.context_tokens) / counts.steps +
                         workload.streams * (steps - counts.steps) / 2;
  const double weights = cost.weight_bytes / counts.steps;
  const double paged = cost.paged_bytes / static_cast<double>(counts.context_tokens) * context;
  const double fixed = cost.fixed_bytes / counts.steps;
  const double floor_seconds = (weights + paged + fixed) / device.read_bytes_per_second;
  return line("decode",
              str("{:.1f} tokens/s, {:.3f} ms a step; memory limit {:.1f} ({:.0f}% reached)",
                  workload.streams / seconds, seconds * 1e3, workload.streams / floor_seconds,
                  100 * floor_seconds / seconds)) +
         line("step bytes", str("{:.3f} GB of weights, {:.3f} GB of KV, {:.3f} GB of fixed state",
                                weights / 1e9, paged / 1e9, fixed / 1e9));
}

int steady_tokens(const Timing& timing) {
  int tokens = 0;
  for (const auto& [depth, part] : timing.by_depth) tokens += part.tokens;
  return tokens;
}

std::string draft_lines(const Workload& workload, const Timing& timing) {
  std::string lines;
  for (const auto& [depth, part] : timing.by_depth) {
    lines += line(
        counted(depth, "draft"),
        str("{} steps of {:.3f} ms, which gave a stream {:.2f} tokens each", part.steps,
            part.seconds / part.steps * 1e3, 1.0 * part.tokens / part.steps / workload.streams));
  }
  return line("decode", str("{:.1f} tokens/s", steady_tokens(timing) / timing.steady_seconds)) +
         lines;
}

std::string idle_line(const Timing& timing, const DeviceLimits& device) {
  const double gap = timing.gap_seconds / timing.steady_steps;
  const double period = gap + timing.work_seconds / timing.steady_steps;
  const double overhead = device.graph_overhead_seconds.value_or(0);
  std::string text = str("{:.2f}% of a decode step: {:.1f} us between steps",
                         100 * (gap + overhead) / period, gap * 1e6);
  if (device.graph_overhead_seconds)
    text += str(", {:.1f} us to start and end a graph", overhead * 1e6);
  return line(device.is_host ? "CPU idle" : "GPU idle", text);
}

std::string op_line(const OpProfile& op, const PhaseProfile& phase, const DeviceLimits& device) {
  const double rate = op.cost.bytes() / op.seconds;
  const auto calls = static_cast<double>(op.calls);
  return str("    {:>9.3f} {:>5.1f}% {:>6.0f} {:>9.1f} {:>8.1f} {:>5.0f}% {:>8.3f}  {}\n",
             op.seconds / phase.steps * 1e3, 100 * op.seconds / phase.total().seconds,
             calls / phase.steps, op.seconds / calls * 1e6, rate / 1e9,
             100 * rate / device.read_bytes_per_second, op.cost.flops / op.seconds / 1e12,
             op.part.empty() ? op.label : str("{}: {}", op.part, op.label));
}

std::string op_table(std::string_view title, std::vector<OpProfile> ops, const PhaseProfile& phase,
                     const DeviceLimits& device) {
  if (ops.empty()) return {};
  std::string text = str("  {}: the mean of {} of {}\n", title, counted(phase.steps, "step"),
                         counted(phase.rows / phase.steps, "row"));
  text += "      ms/step  share  calls   us/call     GB/s  limit  TFLOP/s  op\n";
  std::sort(ops.begin(), ops.end(),
            [](const auto& a, const auto& b) { return a.seconds > b.seconds; });
  for (const OpProfile& op : ops) text += op_line(op, phase, device);
  return text + op_line(phase.total(), phase, device);
}

std::string phase_table(std::string_view name, const PhaseProfile& phase,
                        const DeviceLimits& device) {
  return op_table(str("{} by phase", name), phase.parts(), phase, device) +
         op_table(str("{} by op", name), phase.ops, phase, device);
}

}  // namespace

std::string report_workload(const Workload& workload) {
  return str("\n{}, {} tokens in, {} out\n", counted(workload.streams, "stream"),
             workload.input_tokens, workload.output_tokens);
}

std::string report_inspection(const Inspection& inspection) {
  const ActivationReport& seen = inspection.activations;
  std::string text =
      line("activations", seen.fault.empty()
                              ? str("finite and not zero: RMS {:.2g} to {:.2g} over {} outputs",
                                    seen.least_rms, seen.greatest_rms, seen.outputs)
                              : str("BAD, so the rates mean nothing: {}", seen.fault));
  const Profile& profile = inspection.profile;
  const bool decoded = profile.decode.steps > 0;
  const ExpertUse& use = decoded ? profile.decode.experts : profile.prefill.experts;
  if (use.calls == 0) return text;
  const auto calls = static_cast<double>(use.calls);
  return text +
         line("experts", str("{:.1f} of {} read per layer in {} (fewest {}); uniform "
                             "routing would read {:.1f}",
                             use.distinct / calls, use.experts, decoded ? "decode" : "prefill",
                             use.fewest, use.uniform / calls));
}

std::string report_rates(const Workload& workload, const Timing& timing, const Profile& counts,
                         const DeviceLimits& device) {
  std::string text = prefill_line(workload, timing, counts.prefill, device);
  if (timing.steady_steps > 0 && workload.ways > 1) {
    text += line("decode", str("{:.1f} tokens/s", steady_tokens(timing) / timing.steady_seconds));
  } else if (timing.steady_steps > 0 && counts.decode.steps > 0) {
    const bool drafted = counts.decode.rows > counts.decode.steps * workload.streams;
    text += drafted ? draft_lines(workload, timing)
                    : decode_lines(workload, timing, counts.decode, device);
    text += idle_line(timing, device);
  } else if (workload.output_tokens > 1) {
    text += line("decode",
                 "not measured: the streams never all decoded in one step. Ask for more "
                 "output tokens, or for fewer streams if the cache is full.");
  }
  text +=
      line("measured", str("{}, with {} steady steps and {} preemptions in all",
                           counted(timing.runs, "run"), timing.steady_steps, timing.preemptions));
  return text + line("engine", str("started in {:.2f} s; {}", timing.startup_seconds,
                                   describe(timing.memory)));
}

std::string report_profile(const Profile& profile, const DeviceLimits& device) {
  return phase_table("Prefill", profile.prefill, device) +
         phase_table("Decode", profile.decode, device);
}

std::string report_method(const DeviceLimits& device, bool profiled) {
  std::string text =
      "Prompts are random. Sampling is at temperature 1, top-k 20 and top-p 0.95.\n"
      "Prefill is timed until the last stream has its first token. Decode counts only steady "
      "steps,\n"
      "in which every stream decodes. Both use the host's clock.\n"
      "A memory limit is the rate at which the measured bandwidth moves the weights that were "
      "used,\n"
      "the KV cache and the recurrent state once a step, and writes that state every eighth.\n"
      "Experts and activations come from a separate run of the prompts and the first steady "
      "steps.\n"
      "Idle time runs from an event after one steady step to an event just before the next, and "
      "so\n"
      "holds any wait for the host. Gaps between the kernels of a step are not seen.\n";
  if (device.graph_overhead_seconds) {
    text += "To it is added all that a graph of one tiny kernel takes between two such events.\n";
  }
  if (profiled && !device.is_host) {
    text +=
        "Profiled ops run between events, without graphs or overlap: each reads a few us long.\n";
  }
  return text;
}

}  // namespace plait::bench
