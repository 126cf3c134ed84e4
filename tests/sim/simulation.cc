#include "sim/simulation.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <stdexcept>
#include <utility>

#include "base/format.h"
#include "base/hash.h"
#include "scheduler/scheduler.h"
#include "sim/fake_device.h"

namespace plait::sim {
namespace {

constexpr int kBusyTicks = 500;
constexpr int kDrainTicks = 200'000;

void require(bool condition, const char* otherwise) {
  if (!condition) throw std::runtime_error(otherwise);
}

class Simulation {
 public:
  Simulation(uint64_t seed, Fault fault, Coverage& coverage)
      : seed_(seed),
        fault_(fault),
        coverage_(coverage),
        limits_(random_limits()),
        cache_(random_cache()),
        depth_(between(1, 3)),
        arrival_odds_(between(4, 40)),
        transfer_odds_(between(1, 10)),
        priorities_(one_in(2) ? 2 : 0),
        scheduler_(limits_as_told(), cache_),
        device_(limits_, cache_.blocks, cache_.host_blocks) {}

  void run() {
    for (int tick = 0; tick < kBusyTicks || !scheduler_.idle(); ++tick) {
      require(tick < kBusyTicks + kDrainTicks, "a sequence is starving");
      if (tick < kBusyTicks) act();
      const bool launched = std::ssize(in_flight_) < depth_ && launch();
      require(launched || !in_flight_.empty() || !scheduler_.cache().still() || scheduler_.idle(),
              "nothing can run, yet work is left");
      for (const Tier to : kTiers) transfer(to);
      if (!launched && !in_flight_.empty()) retire();
      scheduler_.audit();
    }
    Cache& cache = scheduler_.cache();
    require(clients_.empty() && cache.used_blocks() == 0, "something was left running");
    require(cache.kept_blocks(Tier::kDevice) <= cache_.most_kept_blocks, "too much was kept");
    if (cache_.keeps) cache.forget();
    require(cache.kept_blocks(Tier::kDevice) + cache.kept_blocks(Tier::kHost) == 0,
            "blocks leaked");
    scheduler_.audit();
    coverage_["preemptions"] += scheduler_.preemptions();
  }

 private:
  struct Client {
    SequenceSpec spec;
    int epoch = 0;  // The resets before it.
    Answer alone;
    Answer received;
  };

  // The device gets to a step or a transfer either as soon as it may, or as late.
  struct Step {
    StepPlan plan;
    std::optional<StepOutcome> outcome;
  };
  struct Transfer {
    std::vector<BlockCopy> copies;
    bool made = false;
  };

  int between(int least, int most) {
    return least + static_cast<int>(keyed_bits(seed_, draws_++) % (most - least + 1));
  }
  bool one_in(int odds) { return between(1, odds) == 1; }

  StepLimits random_limits() {
    const int seqs = between(1, 8);
    const int rows = between(kPageTokens, 400);
    const int state_blocks = between(0, 3);
    return {.seqs = seqs,
            .rows = rows,
            .generating_rows = between(seqs, one_in(2) ? rows : seqs + 4),
            .length = between(2, one_in(4) ? 1400 : 500),
            .state_blocks = state_blocks,
            .attention_parity = one_in(2) ? between(50, 1000) : 0,
            .drafts = one_in(2) ? between(1, kMaxDrafts) : 0,
            .reach = state_blocks > 0 && one_in(2) ? between(1, one_in(2) ? 70 : 300) : 0};
  }

  StepLimits limits_as_told() const {
    StepLimits limits = limits_;
    if (fault_ == Fault::kReachOneShort && limits.reach > 0) --limits.reach;
    return limits;
  }

  // Small pools make eviction and preemption common.
  CacheOptions random_cache() {
    CacheOptions cache{
        .blocks = limits_.state_blocks + limits_.pages() + between(0, one_in(2) ? 12 : 60),
        .keeps = !one_in(8)};
    if (cache.keeps && one_in(2)) cache.host_blocks = between(1, one_in(2) ? 12 : 100);
    if (one_in(8)) cache.most_kept_blocks = between(0, 20);
    return cache;
  }

  void act() {
    if (one_in(arrival_odds_)) submit();
    if (one_in(4 * arrival_odds_) && !clients_.empty()) {
      const auto victim = std::next(clients_.begin(), between(0, std::ssize(clients_) - 1));
      scheduler_.cancel(victim->first);
      clients_.erase(victim);
      ++coverage_["cancels"];
    }
    if (one_in(kBusyTicks)) {
      if (fault_ != Fault::kResetIgnored) scheduler_.cache().forget();
      ++epoch_;
      ++coverage_["resets"];
    }
  }

  // Most start with some or all of an earlier prompt, and some with its answer too.
  std::vector<int32_t> random_prompt() {
    std::vector<int32_t> prompt;
    if (!history_.empty() && !one_in(4)) {
      const SequenceSpec& earlier = history_[between(0, std::ssize(history_) - 1)].spec;
      prompt = earlier.prompt;
      if (one_in(3)) std::ranges::copy(answer_alone(earlier).tokens, std::back_inserter(prompt));
      if (one_in(2)) prompt.resize(between(1, std::ssize(prompt)));
    }
    int length = static_cast<int>(prompt.size()) + (one_in(6) ? 0 : between(1, limits_.length / 2));
    if (one_in(4)) length = round_up(length, kPageTokens) + between(-1, 1);
    length = std::clamp(length, 1, limits_.length);
    while (std::ssize(prompt) < length) prompt.push_back(between(0, kVocabulary - 1));
    prompt.resize(length);
    return prompt;
  }

  void submit() {
    SequenceSpec spec{.prompt = random_prompt(), .priority = between(-priorities_, priorities_)};
    const auto prompt = static_cast<int>(spec.prompt.size());
    // A long answer outgrows what it was admitted with.
    spec.max_length = std::min(limits_.length, prompt + between(0, one_in(4) ? 200 : 8));
    if (one_in(2)) spec.stop_tokens = {between(0, kVocabulary - 1), between(0, kVocabulary - 1)};
    if (one_in(6)) spec.settings.prompt_logprobs = 0;
    if (!one_in(10)) spec.cache_scope = one_in(4) ? "salt" : "";
    for (int i = between(-2, 2); i > 0; --i) spec.boundaries.push_back(between(0, prompt));
    for (int twins = one_in(4) ? between(2, 4) : 1; twins > 0; --twins) {
      spec.settings.key = spec.id = history_.size() + 1;
      clients_[spec.id] = history_.emplace_back(spec, epoch_, answer_alone(spec));
      SequenceSpec sent = spec;
      if (fault_ == Fault::kSaltIgnored) sent.cache_scope = "";
      scheduler_.add(sent);
    }
  }

  bool launch() {
    Step step;
    if (!scheduler_.plan(step.plan, between(0, limits_.drafts))) return false;
    const StepShape& shape = step.plan.descriptor.shape();
    require(shape.rows <= limits_.rows && shape.seqs <= limits_.seqs &&
                shape.generating_rows <= limits_.generating_rows &&
                shape.samples <= limits_.samples(),
            "a step is beyond the limits");
    inspect_prompts(step.plan);
    if (shape.replays()) ++coverage_["replays"];
    if (!step.plan.copies.empty()) ++coverage_["snapshots restored"];
    if (fault_ == Fault::kOneBlockNotRestored && !step.plan.copies.empty())
      step.plan.copies.pop_back();
    if ((in_flight_.empty() || in_flight_.back().outcome) && one_in(2)) execute(step);
    in_flight_.push_back(std::move(step));
    return true;
  }

  void inspect_prompts(const StepPlan& plan) {
    const StepWriter& step = plan.descriptor;
    for (size_t i = 0; i < step.prompts().size(); ++i) {
      const SeqInfo& chunk = step.prompts()[i];
      const SequenceId id = plan.members[step.shape().generating_seqs + i].id;
      const int32_t* history = step.histories()[i];
      require(std::equal(history, history + chunk.start + chunk.rows,
                         clients_.at(id).spec.prompt.begin()),
              "a history is not the prompt");
      const auto runs = std::ranges::count(step.reached(), chunk.slot, &SeqInfo::slot);
      if (runs != 1) ++coverage_[runs == 0 ? "chunks out of reach" : "chunks of several runs"];
    }
    for (const SeqInfo& run : step.reached()) {
      if (run.since > 0 && run.since < run.start) ++coverage_["runs across chunks"];
    }
  }

  void execute(Step& step) {
    const auto planned = step.plan.descriptor.snapshots();
    std::vector snapshots(planned.begin(), planned.end());
    for (Snapshot& snapshot : snapshots)
      snapshot.row -= fault_ == Fault::kSnapshotARowEarly ? 1 : 0;
    if (step.outcome) return;
    step.outcome = device_.run(step.plan, snapshots,
                               [this](uint64_t id, int position) { return guess(id, position); });
  }

  // Mostly right.
  int32_t guess(SequenceId id, int position) {
    const Client& client = history_.at(id - 1);
    const size_t index = position - client.spec.prompt.size();
    if (index < client.alone.tokens.size() && !one_in(5)) return client.alone.tokens[index];
    return one_in(3) ? kNoDraft : between(0, kVocabulary - 1);
  }

  void transfer(Tier to) {
    Transfer& transfer = transfers_[to];
    const auto make = [&] {
      if (!std::exchange(transfer.made, true)) device_.copy(other_than(to), to, transfer.copies);
    };
    const bool lands = !transfer.copies.empty() && one_in(transfer_odds_);
    if (lands) {
      if (fault_ != Fault::kTransferLandsEarly) make();
      scheduler_.cache().finish_transfer(to);
      transfer = {};
      ++coverage_[to == Tier::kHost ? "transfers to the host" : "transfers back"];
    }
    const auto copies = scheduler_.cache().start_transfer(to);
    if (copies.empty()) return;
    transfer = {{copies.begin(), copies.end()}};
    if (one_in(2)) make();
  }

  // The most that some other request may have left for this one.
  int shareable_tokens(const Client& client) const {
    const std::vector<int32_t>& prompt = client.spec.prompt;
    ptrdiff_t most = 0;
    for (const Client& other : history_) {
      if (other.spec.id == client.spec.id || other.epoch != client.epoch ||
          !client.spec.cache_scope || other.spec.cache_scope != client.spec.cache_scope) {
        continue;
      }
      most = std::max(most, std::ranges::mismatch(prompt, other.spec.prompt).in1 - prompt.begin());
    }
    return static_cast<int>(most);
  }

  void retire() {
    Step& step = in_flight_.front();
    execute(step);
    StepOutcome& outcome = *step.outcome;
    for (DraftOutcome& drafts : outcome.drafts) {
      coverage_["accepted drafts"] += drafts.accepted;
      coverage_["rejected drafts"] += drafts.count - drafts.accepted;
      if (fault_ == Fault::kOneDraftTooMany && drafts.accepted < drafts.count) ++drafts.accepted;
    }
    const auto progress = scheduler_.commit(step.plan, outcome.draws, outcome.drafts);
    if (progress.size() < step.plan.members.size()) ++coverage_["dropped draws"];
    for (const auto& [member, token, end, cached_tokens] : progress) {
      Client& client = clients_.at(member.id);
      const auto scores = outcome.scores.begin() + member.scored.first;
      client.received.prompt_scores.insert(client.received.prompt_scores.end(), scores,
                                           scores + member.scored.count);
      if (token) client.received.tokens.push_back(*token);
      if (end == Progress::End::kNone) continue;
      require(client.received == client.alone, "an answer differs from that alone");
      require(cached_tokens <= shareable_tokens(client), "a hit crossed a salt or a reset");
      if (cached_tokens > 0) ++coverage_[limits_.state_blocks > 0 ? "hybrid hits" : "dense hits"];
      if (cached_tokens > 0 && limits_.reach > 0) ++coverage_["hits with a reach"];
      clients_.erase(member.id);
    }
    in_flight_.pop_front();
  }

  uint64_t seed_;
  uint64_t draws_ = 0;
  Fault fault_;
  Coverage& coverage_;
  StepLimits limits_;
  CacheOptions cache_;
  int depth_;
  int arrival_odds_;
  int transfer_odds_;
  int priorities_;
  Scheduler scheduler_;
  FakeDevice device_;
  std::deque<Step> in_flight_;
  ByTier<Transfer> transfers_;
  std::vector<Client> history_;
  std::map<SequenceId, Client> clients_;
  int epoch_ = 0;
};

}  // namespace

std::string simulate(uint64_t seed, Fault fault, Coverage& coverage) {
  try {
    Simulation(seed, fault, coverage).run();
    return {};
  } catch (const std::runtime_error& error) {
    return str("seed {}: {}", seed, error.what());
  }
}

}  // namespace plait::sim
