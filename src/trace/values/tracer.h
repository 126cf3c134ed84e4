// A back end that takes digests of what another's ops write. They change no result.
#pragma once

#include <deque>
#include <type_traits>

#include "trace/forwarding_backend.h"
#include "trace/values/op_outputs.h"
#include "trace/values/op_records.h"
#include "trace/values/step_record.h"

namespace plait::trace {

class Tracer final : public InterceptingBackend<Tracer>, public Watcher {
 public:
  // The first rank of each replica also describes its steps.
  Tracer(Backend& inner, TraceOptions options, int rank = 0, bool first_of_replica = true);

  Device& device() override { return log_; }
  std::vector<Watcher*> watchers() override;
  void begin_part(const StepPart& part) override;
  void begin_layer(int index) override;

  template <typename Args>
  void intercept(const char* name, const Args& args, Op<Args> op) {
    before(args);
    (inner_.*op)(args);
    after(args);
    if (logging()) {
      for (const OpOutput& output : outputs_of(args)) probe(name, output);
    }
    ++place_.index;
  }

  void admit(const WatchedStep& step) override;
  void attend(std::optional<uint64_t> step) override;
  void steer(uint64_t step, const SteeringTable& table) override;
  void retire(uint64_t step, const StepDraws& draws, StepReport& report) override;
  using InterceptingBackend::steer;

 private:
  struct Step {
    WatchedStep watched;
    std::optional<StepDescription> description;
    std::vector<ProbePage> pages;
  };

  // Whose rows the next tensors have.
  struct View {
    Batch batch;
    int first_row = 0;
    bool sampled = false;
    bool logged = false;
    int inexact_rows = 0;
  };

  bool logging() { return log_.wanted() && !scratch().measuring(); }
  bool describes() const { return options_.writes() && first_of_replica_; }

  template <typename Args>
  void before(const Args& /*args*/) {}
  void before(const SteerArgs& args);
  void before(const SampleArgs& args);
  template <typename Args>
  void after(const Args& /*args*/) {}
  void after(const BeginDraftsArgs& args) { view_ = {args.batch}; }
  void after(const NarrowStepArgs& args) { view_ = {*args.narrowed}; }
  void after(const SparseAttentionArgs& args) { view_.inexact_rows += args.ring.window - 1; }
  void after(const SpreadBestArgs& /*args*/) { only_best_ = true; }

  void probe(const char* op, const OpOutput& output);
  void keep(Probe probe, const Tensor& x);
  void keep_view();
  void keep_logits(const Tensor& logits);
  void keep_best(Probe::Kind kind, const Tensor& logits);
  Step* find(uint64_t step);

  TraceOptions options_;
  int rank_;
  bool first_of_replica_;
  ProbeLog log_;
  Place place_;
  View view_;
  bool only_best_ = false;  // Of the next draw's logits.
  bool steered_ = false;
  SlotMirror slots_;
  std::deque<Step> steps_;  // In flight.
};

}  // namespace plait::trace
