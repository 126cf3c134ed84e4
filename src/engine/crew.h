// The runners of one replica, as its scheduler drives them. Rank 0's own is in the first replica,
// and all others are in other processes. The methods are those of Runner.
#pragma once

#include <optional>
#include <vector>

#include "engine/fit.h"
#include "engine/orders.h"
#include "parallel/ranks.h"

namespace plait {

class Crew {
 public:
  // `ranks` is null if there is only one. It returns when all runners are ready.
  Crew(Backend& backend, const Model& model, const RunnerOptions& options, Ranks* ranks,
       int replica);
  ~Crew();
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;

  // Null unless rank 0 is in it.
  void* arena() const { return local_ ? local_->arena() : nullptr; }
  int graphs() const { return local_ ? local_->graphs() : 0; }
  const Flight& flight() const { return flight_; }
  const SteeringTable& steering() const { return steering_; }

  void turn(const StepPlan* plan);
  std::span<const DraftOutcome> await_drafts();
  void finish(int samples);
  // `plan` is that step's. The report gets those of all ranks, in their order.
  StepResults retire(const StepPlan& plan, StepReport& report);

 private:
  void tell(const Message& order, size_t first, size_t end);
  // The first of the others answers where there is no local runner.
  Message ask(Order order);

  Ranks* ranks_;
  std::vector<int> others_;
  size_t samplers_ = 0;  // Those among them that are in the first stage. They come first.
  std::optional<Runner> local_;
  Flight flight_;
  SteeringTable steering_;
  // In place of a local runner's memory.
  std::vector<Steering> steering_rows_;
  std::vector<TokenBias> biases_;
  std::vector<uint32_t> masks_;
  std::vector<DraftOutcome> drafts_;
  ReceivedResults results_;
};

}  // namespace plait
