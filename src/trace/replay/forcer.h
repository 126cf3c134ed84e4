// A back end that puts a trace's drafts and draws in place of its own, so that later steps are the
// recorded ones on any device. What it drew itself is still what the step reports.
#pragma once

#include "trace/forwarding_backend.h"
#include "trace/watcher.h"

namespace plait::trace {

// One step at a time may be in flight.
class Forcer final : public ForwardingBackend, public Watcher {
 public:
  explicit Forcer(Backend& inner);

  std::vector<Watcher*> watchers() override;
  void begin_part(const StepPart& part) override;
  void take_drafts(const TakeDraftsArgs& args) override;
  void sample(const SampleArgs& args) override;
  void admit(const WatchedStep& step) override;

 private:
  void send(std::span<const ForcedToken> tokens, const Buffer& descriptor);
  void apply(const Buffer& descriptor, Batch batch);

  // Descriptors with nothing but patches. Graphs read them too.
  Buffer drafts_;
  Buffer draws_;
  bool in_head_ = false;
};

}  // namespace plait::trace
