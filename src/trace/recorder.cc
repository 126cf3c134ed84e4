#include "trace/recorder.h"

#include <ctime>

#include "base/format.h"
#include "base/json.h"
#include "base/log.h"
#include "trace/values/step_record.h"

namespace plait::trace {
namespace {

constexpr std::string_view kCapped = R"({"type":"end","cause":"size"})"
                                     "\n";

bool has_prompts(const StepPlan& plan) { return !plan.descriptor.prompts().empty(); }

// Those of an earlier trace would pass for this one's.
void remove_dumps(const std::filesystem::path& folder) {
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("step-") && name.ends_with(".safetensors"))
      std::filesystem::remove(entry, error);
  }
}

}  // namespace

Recorder::Recorder(TraceOptions trace, TimingOptions timing, const Json& about)
    : trace_(std::move(trace)),
      timing_(std::move(timing)),
      header_(std::make_shared<Json>(
          Json{{"type", "header"}, {"format", kFormat}, {"version", kFormatVersion}})) {
  header_->update(about);
  if (trace_.writes()) file_.emplace(trace_.file);
  if (!trace_.filter.dumps.names.empty()) {
    make_private_folder(trace_.dump_folder());
    remove_dumps(trace_.dump_folder());
  }
  if (offers_timelines()) make_private_folder(timing_.folder);
  if (!timing_.file.empty()) open_timeline(timing_.file);
  if (timing_.logs) keep_host_spans(true);
}

Recorder::~Recorder() {
  if (session_) close_timeline();
  keep_host_spans(false);
}

void Recorder::begin(const StepLimits& limits, bool pooling, bool offloads) {
  const std::lock_guard lock(mutex_);
  if (!file_) return;
  const TraceFilter& filter = trace_.filter;
  (*header_)["limits"] = {{"seqs", limits.seqs},
                          {"rows", limits.rows},
                          {"generating_rows", limits.generating_rows},
                          {"length", limits.length},
                          {"drafts", limits.drafts},
                          {"state_blocks", limits.state_blocks},
                          {"pooling", pooling}};
  (*header_)["all_steps"] = filter.requests.all() && filter.steps.is_prefix() && !offloads;
  (*header_)["all_ops"] = filter.ops.all();
  file_->append(header_->dump(-1, ' ', false, Json::error_handler_t::replace) + '\n');
}

bool Recorder::admit(const SequenceSpec& spec, std::string_view label, int choice) {
  const std::lock_guard lock(mutex_);
  if (!file_ || !trace_.filter.requests.has(label)) return false;
  write_records(describe_request(spec, label, choice));
  return true;
}

bool Recorder::records_step(int64_t count) const {
  count -= timing_.skipped_steps;
  return count >= 0 && (!timing_.most_steps || count < *timing_.most_steps);
}

void Recorder::choose(uint64_t step, StepPlan& plan) {
  const std::lock_guard lock(mutex_);
  StepWatch& watch = plan.watch;
  if (!file_ || !trace_.filter.steps.has(static_cast<int64_t>(step)))
    std::ranges::fill(watch.traced, 0);
  watch.timeline = session_ && records_step(session_->steps++) ? sessions_ : 0;
  watch.logged = timing_.logs && (has_prompts(plan) || ++decode_steps_ % timing_.log_every == 0);
  watch.timed = watch.timeline > 0 || watch.logged;
  watch.checked = trace_.check_finite;
  watch.reports = true;
}

void Recorder::take(uint64_t step, const StepPlan& plan, StepReport& report) {
  const std::lock_guard lock(mutex_);
  write_records(report.records, report.dumped_bytes);
  const int rank = report.spans.empty() ? 0 : report.spans.front().rank;
  take_host_spans(0, report.spans);
  if (plan.watch.timeline == sessions_)
    on_timeline([&](Timeline& timeline) { timeline.add_step(has_prompts(plan), report.spans); });
  if (!plan.watch.logged) return;
  PhaseTimes times;
  times.add(report.spans, rank);
  const StepShape& shape = plan.descriptor.shape();
  log_info("Step {}{}, {} of {} rows in {} sequences: {}", step,
           rank > 0 ? str(" on rank {}", rank) : "", has_prompts(plan) ? "prefill" : "decode",
           shape.rows, shape.seqs, times.line());
}

void Recorder::note(const Life& life) {
  const std::lock_guard lock(mutex_);
  if (session_ && session_->steps > timing_.skipped_steps)
    on_timeline([&](Timeline& timeline) { timeline.add(life); });
}

// A step's lines go in together or not at all.
void Recorder::write_records(std::string_view lines, uint64_t dumped_bytes) {
  if (!file_) return;
  dumped_bytes_ += dumped_bytes;
  try {
    if (file_->size() + dumped_bytes_ + lines.size() + kCapped.size() <= trace_.most_bytes)
      return file_->append(lines);
    file_->append(kCapped);
    log_warning("The trace ends here, at --trace-max-size {}. Raise that, or add filters.",
                format_bytes(trace_.most_bytes));
  } catch (const ConfigError& error) {
    log_error("The trace ends here. {}", error.what());
  }
  file_.reset();
}

void Recorder::on_timeline(const std::function<void(Timeline&)>& write) {
  try {
    if (session_) write(session_->timeline);
  } catch (const ConfigError& error) {
    log_error("The timeline ends here. {}", error.what());
    session_.reset();
    keep_host_spans(timing_.logs);
  }
}

void Recorder::open_timeline(const std::filesystem::path& path) {
  session_.emplace(Timeline(path), path);
  ++sessions_;
  keep_host_spans(true);
}

void Recorder::close_timeline() {
  std::vector<Span> rest;
  take_host_spans(0, rest);
  on_timeline([&](Timeline& timeline) {
    if (records_step(session_->steps - 1)) timeline.add(rest);
    for (const std::string& line : timeline.close()) log_info("{}", line);
  });
  session_.reset();
  keep_host_spans(timing_.logs);
}

void Recorder::start_timeline() {
  const std::lock_guard lock(mutex_);
  if (session_)
    throw RequestError("A timeline is being recorded already. POST /stop_profile first.");
  open_timeline(timing_.folder / str("plait-{}-{}.json", std::time(nullptr), sessions_ + 1));
}

std::filesystem::path Recorder::stop_timeline() {
  const std::lock_guard lock(mutex_);
  if (!session_) throw RequestError("No timeline is being recorded. POST /start_profile first.");
  std::filesystem::path path = session_->path;
  close_timeline();
  return path;
}

}  // namespace plait::trace
