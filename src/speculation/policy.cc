#include "speculation/policy.h"

#include <algorithm>
#include <utility>

#include "speculation/sizes.h"

namespace plait {
namespace {

constexpr double kTrialShare = 0.003;  // Of all time.
constexpr double kLeastLoss = 0.03;    // Of a step, so that near ties are not tried all the time.
constexpr double kLeastDraftCost = 0.03;  // Of a step, assumed until it is measured.
constexpr double kFading = 1 - 1.0 / 48;  // In each step.
constexpr double kTimeGain = 1.0 / 8;

}  // namespace

DraftPolicy::DraftPolicy(const StepLimits& limits, bool adaptive)
    : adaptive_(adaptive), depths_(draft_depths(limits.drafts)) {
  for (const int seqs : graph_sizes(limits.seqs)) {
    const auto allowed =
        std::ranges::count_if(depths_, [&](int depth) { return limits.allows(seqs, depth); });
    loads_.push_back({seqs, std::vector<double>(allowed)});
  }
}

size_t DraftPolicy::load_of(int seqs) const {
  return std::ranges::lower_bound(loads_, seqs, {}, &Load::seqs) - loads_.begin();
}

double DraftPolicy::seconds(const Load& load, size_t choice) const {
  size_t known = choice;
  while (known > 0 && load.seconds[known] == 0) --known;
  return load.seconds[known] * (1 + kLeastDraftCost * (depths_[choice] - depths_[known]));
}

double DraftPolicy::rate(const Load& load, size_t choice) const {
  double tokens = 1;
  double reached = 1;
  for (int i = 0; i < depths_[choice]; ++i) tokens += reached *= chances_[i].mean;
  return tokens / seconds(load, choice);
}

size_t DraftPolicy::best(const Load& load) const {
  size_t found = 0;
  for (size_t choice = 1; choice < load.seconds.size(); ++choice) {
    if (rate(load, choice) > rate(load, found)) found = choice;
  }
  return found;
}

double DraftPolicy::loss(const Load& load, size_t choice) const {
  return seconds(load, choice) *
         std::max(kLeastLoss, 1 - rate(load, choice) / rate(load, best(load)));
}

int DraftPolicy::choose(int seqs) const {
  const Load& load = loads_[load_of(seqs)];
  const size_t most = load.seconds.size() - 1;
  if (!adaptive_) return depths_[most];
  if (most == 0 || load.seconds[0] == 0) return 0;
  const size_t choice = best(load);
  const size_t trial = choice == 0 || (tries_more_ && choice < most) ? choice + 1 : choice - 1;
  return depths_[credit_seconds_ >= loss(load, trial) ? trial : choice];
}

void DraftPolicy::note_outcome(int rows, int accepted) {
  for (int i = 0; i < std::min(rows, accepted + 1); ++i) {
    Chance& chance = chances_[i];
    chance.mean += ((i < accepted ? 1 : 0) - chance.mean) / ++chance.weight;
  }
}

void DraftPolicy::note_step(int seqs, int depth, std::optional<double> measured) {
  Load& load = loads_[load_of(seqs)];
  const size_t choice = std::ranges::find(depths_, depth) - depths_.begin();
  if (load.seconds[0] > 0 && load.seconds.size() > 1) {
    credit_seconds_ += kTrialShare * seconds(load, choice);
    if (const size_t usual = best(load); choice != usual && credit_seconds_ > 0) {
      credit_seconds_ -= loss(load, choice);
      tries_more_ = choice < usual;
    }
  }
  for (Chance& chance : chances_) chance.weight = std::max(chance.weight * kFading, 0.5);
  if (!measured) return;

  double& known = load.seconds[choice];
  const bool repeated = std::exchange(load.last_timed, choice) == choice;
  if (known == 0) {
    known = *measured;
  } else if (const double ratio = std::min(*measured / known, 2.0); !repeated) {
    known *= (1 + ratio) / 2;
  } else {
    // What slows one count, such as growing contexts, slows the others too.
    for (double& time : load.seconds) time *= 1 + kTimeGain * (ratio - 1);
  }
}

}  // namespace plait
