#include "engine/crew.h"

#include <algorithm>

namespace plait {

Crew::Crew(Backend& backend, const Model& model, const RunnerOptions& options, Ranks* ranks,
           int replica)
    : ranks_(ranks), flight_(options.limits.stages, backend.device().is_host()) {
  if (replica == 0) {
    steering_ = local_.emplace(backend, model, options).steering();
  } else {
    const size_t samples = options.limits.samples();
    const int mask_words = ceil_div(model.info().vocabulary, 32);
    steering_rows_.resize(samples);
    biases_.resize(samples * kMaxBiases);
    masks_.resize(samples * mask_words);
    steering_ = {steering_rows_.data(), biases_.data(), masks_.data(), mask_words};
  }
  if (ranks == nullptr) return;
  const Layout& layout = ranks->layout();
  const int first = replica * layout.replica_ranks();
  for (int rank = std::max(first, 1); rank < first + layout.replica_ranks(); ++rank) {
    others_.push_back(rank);
    ranks->receive(rank);
  }
  samplers_ = layout.tensor - (local_ ? 1 : 0);
}

Crew::~Crew() {
  for (const int rank : others_) ranks_->send(rank, Message::of(Order::kStop, false));
}

void Crew::tell(const Message& order, size_t first, size_t end) {
  for (size_t i = first; i < end; ++i) ranks_->send(others_[i], order);
}

Message Crew::ask(Order order) {
  ranks_->send(others_.front(), Message::of(order, true));
  return ranks_->receive(others_.front());
}

void Crew::turn(const StepPlan* plan) {
  flight_.turn(plan != nullptr, plan != nullptr && plan->steered);
  if (!others_.empty()) {
    Message order = Message::of(plan != nullptr ? Order::kLaunch : Order::kTurn, false);
    if (plan != nullptr) save_plan(*plan, order);
    tell(order, 0, others_.size());
  }
  if (local_) local_->turn(plan);
}

std::span<const DraftOutcome> Crew::await_drafts() {
  if (local_) return local_->await_drafts();
  ask(Order::kAwaitDrafts).get(drafts_);
  return drafts_;
}

void Crew::finish(int samples) {
  flight_.finish();
  const auto steer = [&](int rows, size_t first, size_t end) {
    if (first == end) return;
    Message order = Message::of(Order::kFinish, false);
    save_steering(steering_, rows, order);
    tell(order, first, end);
  };
  steer(samples, 0, samplers_);
  steer(0, samplers_, others_.size());
  if (local_) local_->finish();
}

StepResults Crew::retire(const StepPlan& plan, StepReport& report) {
  flight_.retire();
  if (!others_.empty()) tell(Message::of(Order::kRetire, false), local_ ? 0 : 1, others_.size());
  StepResults results;
  if (local_) {
    results = local_->retire(report);
  } else {
    Message answer = ask(Order::kRetire);
    results = results_.load(answer);
  }
  if (!plan.watch.has_news()) return results;
  for (const int rank : others_) {
    Message news = ranks_->receive(rank);
    report.load(news);
  }
  return results;
}

}  // namespace plait
