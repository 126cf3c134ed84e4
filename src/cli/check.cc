#include "cli/check.h"

#include <cstdio>
#include <cstdlib>
#include <numeric>

#include "base/format.h"
#include "base/log.h"
#include "base/scratch_folder.h"
#include "cli/check_run.h"
#include "trace/reading/diff.h"

namespace plait {
namespace {

class Checker {
 public:
  Checker(const ModelFlags& flags, Launch& launch)
      : flags_(flags),
        startup_(flags, &launch),
        model_(startup_.load()),
        requests_(check_requests(
            model_.info(), flags.engine.max_model_len.value_or(model_.info().max_positions))) {}

  void run_plain() {
    plain_ = run_requests(startup_, model_, flags_, requests_, {}, file_of("plain"));
    print("Run", "Result");
    conclude(
        "plain", plain_.error.empty(),
        plain_.error.empty() ? "all finite: eager, alone, cold, without drafts" : plain_.error);
  }

  void run_variant(const char* name, const CheckWay& way) {
    if (const char* reason = why_not(way)) return print(name, str("skipped: {}", reason));
    const CheckRun run = run_requests(startup_, model_, flags_, requests_, way, file_of(name));
    std::string evidence;
    if (way.graphs) evidence += str(", graphs of {} sizes", run.graphs);
    if (way.batched) evidence += str(", {} steps", run.stats.steps);
    if (way.cached) evidence += str(", {} tokens cached", run.stats.cached_tokens);
    if (way.speculating) {
      const auto& accepted = run.stats.accepted_drafts;
      evidence += str(", {} of {} drafts accepted", std::reduce(accepted.begin(), accepted.end()),
                      run.stats.drafts);
    }
    if (way.graphs && !way.batched && run.graphs == 0)
      return print(name, "skipped: this run has no graphs");
    compare(name, std::nullopt, evidence);
  }

  // The answers become part of the prompts, so that a near tie cannot make the two part.
  void run_on_cpu(double tolerance) {
    constexpr const char* kName = "cpu";
    if (startup_.backend().name() == "cpu" && startup_.ranks() == nullptr)
      return print(kName, "skipped: this is the CPU");
    ModelFlags flags{.model = flags_.model,
                     .revision = flags_.revision,
                     .load_format = flags_.load_format,
                     .hf_overrides = flags_.hf_overrides,
                     .formats = flags_.formats,
                     .state = flags_.state,
                     .speculation = {.off = true},
                     .device = DeviceChoice::kCpu,
                     .watch = flags_.watch};
    flags.formats.activations = DType::kBF16;
    std::vector<Request> requests = requests_;
    for (size_t i = 0; i < requests.size(); ++i) {
      const std::vector<int32_t>& answer = plain_.answers[i];
      if (answer.empty()) continue;
      requests[i].prompt.insert(requests[i].prompt.end(), answer.begin(), answer.end() - 1);
      requests[i].max_tokens = 1;
    }
    try {
      Startup cpu(flags);
      run_requests(cpu, cpu.load(), flags, requests, {}, file_of(kName));
    } catch (const ConfigError& error) {
      return print(kName, str("skipped: {}", error.what()));
    }
    compare(kName, tolerance, {});
  }

  bool sound() const { return sound_; }
  bool has_graphs() {
    return !startup_.backend().device().is_host() && !flags_.engine.enforce_eager;
  }
  bool has_drafts() const { return model_.info().most_drafts > 0 && model_.info().has_head; }
  bool has_cache() const { return flags_.engine.enable_prefix_caching; }

  int finish() {
    if (sound_) return EXIT_SUCCESS;
    folder_.keep();
    std::fputs(str("\n{}The traces are in {}, for `plait trace diff`.\n", details_,
                   folder_.path().string())
                   .c_str(),
               stdout);
    return EXIT_FAILURE;
  }

 private:
  std::filesystem::path file_of(std::string_view name) const {
    return folder_.path() / str("{}.jsonl", name);
  }

  const char* why_not(const CheckWay& way) {
    if (way.graphs && !has_graphs()) return "this run has no graphs";
    if (way.speculating && !has_drafts()) return "this run has no drafter";
    if (way.cached && !has_cache()) return "this run has no prefix cache";
    return nullptr;
  }

  void compare(const char* name, std::optional<double> tolerance, std::string evidence) {
    const trace::Comparison result =
        trace::compare_traces(file_of("plain"), file_of(name), tolerance);
    if (result.excused > 0) evidence += str(", but for {} after near ties", result.excused);
    if (result.differences.empty()) {
      return print(name, str("{}: {} values{}",
                             tolerance ? str("within {:.2g}", result.greatest) : "same bits",
                             result.values, evidence));
    }
    if (sound_) details_ = str("A is plain and B is {}. {}", name, describe(result));
    conclude(name, false, result.differences.front().place);
  }

  void conclude(std::string_view name, bool passed, const std::string& result) {
    sound_ = sound_ && passed;
    print(name, (passed ? "" : "FAILED: ") + result);
  }

  static void print(std::string_view name, const std::string& result) {
    std::fputs(str("{:<13}{}\n", name, result).c_str(), stdout);
    std::fflush(stdout);
  }

  const ModelFlags& flags_;
  ScratchFolder folder_;
  Startup startup_;
  const Model& model_;
  std::vector<Request> requests_;
  CheckRun plain_;
  bool sound_ = true;
  std::string details_;  // Of the first difference.
};

}  // namespace

int run_check(const ModelFlags& model_flags, const CheckFlags& flags, Launch& launch) {
  Checker checker(model_flags, launch);
  set_log_level(LogLevel::kError);
  checker.run_plain();
  if (!checker.sound()) return checker.finish();
  checker.run_variant("graphs", {.graphs = true});
  checker.run_variant("batched", {.batched = true});
  checker.run_variant("cached", {.cached = true});
  checker.run_variant("speculating", {.speculating = true});
  checker.run_variant("together",
                      {checker.has_graphs(), true, checker.has_cache(), checker.has_drafts()});
  if (flags.against_cpu) checker.run_on_cpu(flags.tolerance);
  return checker.finish();
}

}  // namespace plait
