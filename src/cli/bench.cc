#include "cli/bench.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>

#include "base/error.h"
#include "base/format.h"
#include "cli/bench_measure.h"
#include "cli/bench_ranks.h"
#include "cli/bench_report.h"
#include "cli/bench_scenes.h"

namespace plait {
namespace {

using bench::Workload;

Workload parse_workload(const std::string& text) {
  std::array<int, 3> numbers{};
  const char* next = text.data();
  const char* const end = next + text.size();
  for (int& number : numbers) {
    const auto [rest, error] = std::from_chars(next, end, number);
    const bool ends_well = &number == &numbers.back() ? rest == end : *rest == ':';
    if (error != std::errc() || number < 1 || !ends_well) {
      throw ConfigError(str(
          "--workload '{}' is not STREAMS:IN:OUT. Give three positive numbers: the streams, and "
          "each one's input and output tokens, as in 32:512:256.",
          text));
    }
    next = rest + 1;
  }
  return {numbers[0], numbers[1], numbers[2]};
}

std::vector<Workload> chosen_workloads(const BenchOptions& options, const Device& device) {
  std::vector<Workload> workloads;
  for (const std::string& text : options.workloads) {
    if (!bench::parse_scene(text)) workloads.push_back(parse_workload(text));
  }
  if (!options.workloads.empty()) return workloads;
  if (device.runs_on_cpu()) return {{1, 256, 64}};
  return {{1, 1024, 256}, {32, 512, 256}};
}

// A server's own options, with room for every stream unless a flag says otherwise.
EngineOptions options_for(const Workload& workload, EngineOptions options, const Device& device,
                          const ModelInfo& model) {
  const int seqs =
      options.max_num_seqs.value_or(std::max(default_max_num_seqs(device), workload.streams));
  if (seqs < workload.streams) {
    throw ConfigError(str("A workload of {} streams does not fit in --max-num-seqs {}. Raise it.",
                          workload.streams, seqs));
  }
  if (seqs == workload.streams) options.max_num_seqs = seqs;
  const int64_t length = int64_t{workload.input_tokens} + workload.output_tokens;
  if (const int longest = options.max_model_len.value_or(model.max_positions); length > longest) {
    throw ConfigError(
        str("A workload of {} input and {} output tokens is beyond the context length "
            "of {}. Shorten it.",
            workload.input_tokens, workload.output_tokens, longest));
  }
  check(options, model);
  return options;
}

void print(const std::string& text) {
  std::fputs(text.c_str(), stdout);
  std::fflush(stdout);
}

}  // namespace

void check_workloads(const BenchOptions& options) {
  for (const std::string& text : options.workloads) {
    if (!bench::parse_scene(text)) {
      parse_workload(text);
    } else if (options.profile) {
      throw ConfigError(str("--profile does not apply to --workload {}. Drop one of them.", text));
    }
  }
}

int run_bench(Backend& backend, const Model& model, const EngineOptions& engine_options,
              const BenchOptions& options, Ranks* ranks, trace::Recorder* recorder) {
  Device& device = backend.device();
  std::vector<Workload> workloads = chosen_workloads(options, device);
  std::vector<bench::Subject> subjects;
  subjects.reserve(workloads.size());
  for (Workload& workload : workloads) {
    if (ranks != nullptr) workload.ways = ranks->layout().pipeline * ranks->layout().data;
    subjects.push_back({backend, model, options_for(workload, engine_options, device, model.info()),
                        ranks, recorder});
  }

  bench::DeviceLimits limits{device.is_host(), backend.measure_read_bytes_per_second()};
  if (!engine_options.enforce_eager) {
    limits.graph_overhead_seconds = bench::measure_graph_overhead_seconds(backend);
  }
  print(str("Model   {}: {}\nDevice  {} ({}), reading {:.1f} GB/s\n", model.info().architecture,
            model.info().summary, device.name(), backend.name(),
            limits.read_bytes_per_second / 1e9));

  if (ranks != nullptr) {
    print(str("Ranks   {} ({}). Bytes, FLOPs, memory limits and ops are those of rank 0\n",
              ranks->layout().ranks(), describe(ranks->layout())));
  }

  bool sound = true;
  for (size_t i = 0; i < workloads.size(); ++i) {
    const Workload& workload = workloads[i];
    print(bench::report_workload(workload));
    // This also warms up: it loads the kernels, and touches the weights.
    const bench::Inspection inspection = bench::inspect_workload(subjects[i], workload);
    sound = sound && inspection.activations.fault.empty();
    const bench::Timing timing = bench::time_workload(subjects[i], workload);
    print(bench::report_rates(workload, timing, inspection.profile, limits));
    print(bench::report_inspection(inspection));
    if (options.profile) {
      const Profile profile = bench::profile_workload(subjects[i], workload);
      print(bench::report_profile(profile, limits));
      if (ranks != nullptr) print(bench::report_ranks(*ranks, profile));
    }
  }
  if (!workloads.empty()) print("\n" + bench::report_method(limits, options.profile));
  for (const std::string& text : options.workloads) {
    if (const auto scene = bench::parse_scene(text)) {
      print("\n" + scene->run({backend, model, engine_options, ranks, recorder}, scene->tokens));
    }
  }
  return sound ? 0 : 1;
}

}  // namespace plait
