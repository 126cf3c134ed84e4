#include "trace/replay/forcer.h"

namespace plait::trace {
namespace {

constexpr size_t kDescriptorBytes = size_t{256} << 10;  // For over 10,000 tokens.

}  // namespace

Forcer::Forcer(Backend& inner)
    : ForwardingBackend(inner),
      drafts_(inner.device().allocate(kDescriptorBytes)),
      draws_(inner.device().allocate(kDescriptorBytes)) {
  send({}, drafts_);
  send({}, draws_);
}

std::vector<Watcher*> Forcer::watchers() {
  std::vector<Watcher*> all = inner_.watchers();
  all.push_back(this);
  return all;
}

void Forcer::begin_part(const StepPart& part) {
  inner_.begin_part(part);
  in_head_ = part.kind == StepPart::kHead;
}

void Forcer::take_drafts(const TakeDraftsArgs& args) {
  apply(drafts_, args.batch);
  inner_.take_drafts(args);
}

void Forcer::sample(const SampleArgs& args) {
  inner_.sample(args);
  if (in_head_) apply(draws_, *args.batch);
}

void Forcer::admit(const WatchedStep& step) {
  send(step.plan->watch.forced_drafts, drafts_);
  send(step.plan->watch.forced_draws, draws_);
}

void Forcer::send(std::span<const ForcedToken> tokens, const Buffer& descriptor) {
  StepWriter patches;
  for (const ForcedToken& forced : tokens)
    patches.patch(SlotTable::kTokens, forced.slot, forced.position, {&forced.token, 1});
  std::vector<std::byte> bytes(patches.bytes());
  PLAIT_CHECK(bytes.size() <= kDescriptorBytes);
  inner_.device().copy(descriptor.get(), bytes.data(), patches.write(bytes));
}

void Forcer::apply(const Buffer& descriptor, Batch batch) {
  batch.shape.generating_rows = 0;  // That leaves the op only its patches.
  inner_.adopt_step({static_cast<const StepHeader*>(descriptor.get()), &batch});
}

}  // namespace plait::trace
