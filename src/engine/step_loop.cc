#include "engine/step_loop.h"

#include <bit>
#include <cmath>
#include <utility>

#include "base/error.h"

namespace plait {

StepLoop::StepLoop(Backend& backend, const Model& model, const Fit& fit,
                   const EngineOptions& options, StepCallback on_step, Ranks* ranks,
                   trace::Recorder* recorder, int replica)
    : scheduler_(fit.limits, fit.cache),
      policy_(fit.limits, options.adaptive_drafts),
      crew_(backend, model, runner_options(fit, options, on_step != nullptr), ranks, replica),
      offloader_(backend.device(), crew_.arena(), model.state_layout().block_bytes(),
                 fit.cache.host_blocks),
      on_step_(std::move(on_step)),
      recorder_(recorder),
      hidden_(model.info().hidden),
      plans_(crew_.flight().places()),
      drafts_(fit.limits.drafts > 0) {}

EngineStats StepLoop::stats() const {
  EngineStats stats = totals_;
  stats.running = scheduler_.running();
  stats.waiting = scheduler_.waiting();
  stats.used_blocks = scheduler_.cache().used_blocks();
  stats.cached_blocks = scheduler_.cache().kept_blocks(Tier::kDevice);
  stats.offloaded_blocks = scheduler_.cache().kept_blocks(Tier::kHost);
  stats.restored_blocks = offloader_.moved_blocks(Tier::kDevice);
  stats.preemptions = scheduler_.preemptions();
  return stats;
}

void StepLoop::add(Arrival arrival) {
  const SequenceSpec& spec = arrival.spec;
  clients_[spec.id] = {.on_output = std::move(arrival.on_output),
                       .wants_logprobs = spec.settings.logprobs != kNoLogprobs,
                       .unreported_prompt_tokens = static_cast<int>(spec.prompt.size()),
                       .steerer = std::move(arrival.steerer)};
  if (recorder_ != nullptr) {
    Client& client = clients_.at(spec.id);
    client.traced = recorder_->admit(spec, arrival.label, arrival.choice);
    client.life = {spec.id, std::move(arrival.label), trace::now_ns()};
    paused_ |= scheduler_.idle();
  }
  scheduler_.add(std::move(arrival.spec));
}

void StepLoop::cancel(RequestId id) {
  if (!clients_.contains(id)) return;
  scheduler_.cancel(id);
  finish(id, {.finish = FinishReason::kCancelled});
}

void StepLoop::finish(RequestId id, const Output& output) {
  const auto client = clients_.extract(id);
  if (recorder_ != nullptr) {
    client.mapped().life.ended_ns = trace::now_ns();
    recorder_->note(client.mapped().life);
  }
  client.mapped().on_output(output);
}

bool StepLoop::advance() {
  const Flight& flight = crew_.flight();
  bool moved = offloader_.exchange(scheduler_.cache());
  const bool launched = flight.can_launch() && launch_next();
  moved |= offloader_.exchange(scheduler_.cache());
  if (launched || moved) return true;
  if (flight.in_flight() == 0) {
    offloader_.pause();
    return false;
  }
  const Planned& oldest = planned(flight.retired());
  if (flight.returned() == 0) {
    crew_.turn(nullptr);
  } else if (flight.awaits_steering() && flight.returned() == 1) {
    steer(oldest.plan);
  } else {
    retire(oldest);
  }
  return true;
}

bool StepLoop::plan_next() {
  const trace::HostSpan span("schedule");
  const Flight& flight = crew_.flight();
  auto& [plan, seqs, depth] = planned(flight.launched());
  seqs = ceil_div(scheduler_.running(), flight.stages());
  depth = policy_.choose(seqs);
  if (!scheduler_.plan(plan, depth, flight.piped())) return false;
  for (size_t i = plan.descriptor.shape().generating_seqs; i < plan.members.size(); ++i) {
    auto& admitted = clients_.at(plan.members[i].id).admitted;
    if (!admitted) admitted = std::chrono::steady_clock::now();
  }
  if (recorder_ != nullptr) choose_watch(plan);
  return true;
}

void StepLoop::choose_watch(StepPlan& plan) {
  plan.watch.traced.clear();
  for (const StepMember& member : plan.members) {
    Client& client = clients_.at(member.id);
    plan.watch.traced.push_back(client.traced ? 1 : 0);
    if (client.life.admitted_ns == 0) client.life.admitted_ns = trace::now_ns();
  }
  plan.watch.after_pause = std::exchange(paused_, false);
  recorder_->choose(crew_.flight().launched(), plan);
}

bool StepLoop::launch_next() {
  if (!held_ && !plan_next()) return false;
  const StepPlan& plan = planned(crew_.flight().launched()).plan;
  // A drafter adds its state to a snapshot only when the step that takes that has come round.
  held_ = drafts_ && !plan.copies.empty() && crew_.flight().piped() > 0;
  if (!held_) crew_.turn(&plan);
  return !held_;
}

// Every earlier draw has been delivered, and so has reached its steerer.
void StepLoop::steer(const StepPlan& plan) {
  struct Task {
    Steerer& steerer;
    int sample;
    std::span<const int32_t> drafts;
    std::exception_ptr failure;
  };
  std::vector<Task> tasks;
  const std::span<const DraftOutcome> outcomes = crew_.await_drafts();
  for (size_t i = 0; i < plan.members.size(); ++i) {
    const StepMember& member = plan.members[i];
    if (member.sample == kNoSample) continue;
    for (int j = 0; j <= member.drafts; ++j) crew_.steering()[member.sample + j].steering = {};
    const auto client = clients_.find(member.id);
    if (client == clients_.end() || !client->second.steerer) continue;
    Task& task = tasks.emplace_back(*client->second.steerer, member.sample);
    if (member.drafts > 0) task.drafts = std::span(outcomes[i].drafts).first(outcomes[i].count);
  }
  mask_threads_.run(static_cast<int>(tasks.size()), [&](int i, int) {
    const trace::HostSpan span("steer");
    try {
      tasks[i].steerer.describe(crew_.steering(), tasks[i].sample, tasks[i].drafts);
    } catch (...) {
      tasks[i].failure = std::current_exception();
    }
  });
  for (const Task& task : tasks) {
    if (task.failure) std::rethrow_exception(task.failure);
  }
  crew_.finish(plan.descriptor.shape().samples);
}

void StepLoop::retire(const Planned& step) {
  const StepPlan& plan = step.plan;
  StepReport report;
  results_ = crew_.retire(plan, report);
  if (recorder_ != nullptr) take_report(plan, report);
  const trace::HostSpan span("output copy");
  undelivered_ = scheduler_.commit(plan, results_.tokens, results_.outcomes);
  note_drafts(step);
  const uint64_t tokens_before = totals_.generated_tokens;
  const auto rows = static_cast<unsigned>(plan.descriptor.shape().rows);
  ++totals_.steps;
  ++totals_.steps_by_rows[std::bit_width(rows - 1)];
  totals_.rows += rows;
  for (const Progress& progress : undelivered_) {
    if (progress.token) ++totals_.generated_tokens;
    if (!progress.token && progress.end == Progress::End::kNone) continue;
    int& unreported = clients_.at(progress.member.id).unreported_prompt_tokens;
    if (unreported > 0) totals_.cached_tokens += progress.cached_tokens;
    totals_.prompt_tokens += std::exchange(unreported, 0);
  }
  if (!on_step_) return;
  on_step_({plan.descriptor.shape(), results_.seconds, results_.gap_seconds,
            static_cast<int>(totals_.generated_tokens - tokens_before)});
}

void StepLoop::take_report(const StepPlan& plan, StepReport& report) {
  const trace::HostSpan span("report");
  faults_.clear();
  for (size_t i = 0; i < plan.members.size() && !report.faults.empty(); ++i) {
    const StepMember& member = plan.members[i];
    const int accepted = member.drafts > 0 ? results_.outcomes[i].accepted : 0;
    if (auto fault = report.first_fault(member.id, accepted))
      faults_[member.id] = std::move(*fault);
  }
  recorder_->take(crew_.flight().retired() - 1, plan, report);
}

void StepLoop::note_drafts(const Planned& step) {
  const StepShape& shape = step.plan.descriptor.shape();
  const bool as_chosen = shape.seqs == step.seqs && shape.generating_seqs == shape.seqs &&
                         shape.depth == step.depth && !shape.replays();
  policy_.note_step(step.seqs, step.depth,
                    as_chosen ? std::optional(results_.seconds) : std::nullopt);
  auto next = undelivered_.begin();
  for (size_t i = 0; i < results_.outcomes.size(); ++i) {
    const StepMember& member = step.plan.members[i];
    const DraftOutcome& outcome = results_.outcomes[i];
    int tokens = 0;  // What follows a sequence's end counts for nothing.
    for (; next != undelivered_.end() && next->member.id == member.id; ++next) ++tokens;
    if (tokens == 0) continue;
    policy_.note_outcome(member.drafts, outcome.accepted);
    totals_.draft_rounds += outcome.count > 0 ? 1 : 0;
    totals_.drafts += outcome.count;
    for (int place = 0; place + 1 < tokens; ++place) ++totals_.accepted_drafts.at(place);
  }
}

void StepLoop::deliver() {
  if (undelivered_.empty()) return;
  const trace::HostSpan span("output copy");
  for (auto rest = std::exchange(undelivered_, {}); !rest.empty();) {
    const SequenceId id = rest.front().member.id;
    const auto end =
        std::ranges::find_if(rest, [&](const Progress& p) { return p.member.id != id; });
    const std::span own(rest.begin(), end);
    for (const Progress& progress : own) {
      if (clients_.contains(id)) deliver(progress, own.back().end != Progress::End::kNone);
    }
    rest = rest.subspan(own.size());
  }
}

void StepLoop::pool(Client& client, RowRange rows) const {
  client.pooled_sums.resize(hidden_);
  client.pooled_rows += rows.count;
  const uint16_t* next = results_.hidden + rows.first * hidden_;
  for (int row = 0; row < rows.count; ++row) {
    for (double& sum : client.pooled_sums) sum += bf16_to_float(*next++);
  }
}

std::optional<std::string> StepLoop::why_failed(const Progress& progress, Client& client) {
  if (const auto fault = faults_.find(progress.member.id); fault != faults_.end())
    return fault->second;
  if (progress.token == kUnsoundDraw ||
      !std::ranges::all_of(client.pooled_sums, [](double sum) { return std::isfinite(sum); })) {
    return "the model's output is not finite. With --check-finite, the server names the op at "
           "fault";
  }
  if (progress.token && client.steerer && !client.steerer->accept(*progress.token))
    return "the grammar allows no token that the model can draw";
  return std::nullopt;
}

void StepLoop::deliver(const Progress& progress, bool ends) {
  const StepMember& member = progress.member;
  Client& client = clients_.at(member.id);
  const auto scores = results_.prompt_scores.subspan(member.scored.first, member.scored.count);
  client.prompt_scores.insert(client.prompt_scores.end(), scores.begin(), scores.end());
  if (member.pooled.count > 0) pool(client, member.pooled);
  if (const std::optional<std::string> error = why_failed(progress, client)) {
    if (!ends) scheduler_.cancel(member.id);
    return finish(member.id, {.finish = FinishReason::kError, .error = *error});
  }
  if (!progress.token && progress.end == Progress::End::kNone) return;
  if (recorder_ != nullptr && client.life.first_token_ns == 0)
    client.life.first_token_ns = trace::now_ns();

  std::vector<float> pooled(client.pooled_sums.size());
  for (size_t i = 0; i < pooled.size(); ++i)
    pooled[i] = static_cast<float>(client.pooled_sums[i] / client.pooled_rows);
  const std::vector<TokenScore> prompt_scores = std::exchange(client.prompt_scores, {});
  Output output{.token = progress.token,
                .prompt_scores = prompt_scores,
                .pooled = pooled,
                .admitted = *client.admitted,
                .cached_tokens = progress.cached_tokens};
  if (progress.token && client.wants_logprobs)
    output.score = &results_.sample_scores[member.sample];
  if (progress.end == Progress::End::kStop) output.finish = FinishReason::kStop;
  if (progress.end == Progress::End::kLength) output.finish = FinishReason::kLength;
  output.finish ? finish(member.id, output) : client.on_output(output);
}

void StepLoop::abandon() {
  while (!clients_.empty()) finish(clients_.begin()->first, {.finish = FinishReason::kCancelled});
}

}  // namespace plait
