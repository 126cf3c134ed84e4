#include "trace/watcher.h"

#include <tuple>

#include "base/format.h"
#include "trace/place.h"

namespace plait {

void StepReport::load(Message& message) {
  StepReport other;
  message.get(other.records, other.dumped_bytes, other.faults, other.spans);
  records += other.records;
  dumped_bytes += other.dumped_bytes;
  faults.insert(faults.end(), other.faults.begin(), other.faults.end());
  spans.insert(spans.end(), other.spans.begin(), other.spans.end());
}

std::optional<std::string> StepReport::first_fault(SequenceId id, int accepted) const {
  const auto order = [](const NonFinite& f) { return std::tie(f.layer, f.index, f.position); };
  const NonFinite* first = nullptr;
  for (const NonFinite& fault : faults) {
    if (fault.id != id || fault.draft > accepted) continue;
    if (first == nullptr || order(fault) < order(*first)) first = &fault;
  }
  if (first == nullptr) return std::nullopt;
  return str("a value is not finite at {} ({}{})",
             trace::describe_place(first->position, first->layer, first->op.view()),
             first->tensor.view(), first->rank > 0 ? str(", on rank {}", first->rank) : "");
}

}  // namespace plait
