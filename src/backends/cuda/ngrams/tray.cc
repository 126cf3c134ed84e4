#include "backends/cuda/ngrams/tray.h"

#include <sys/resource.h>

#include <utility>

namespace plait::cuda {

void Gatherer::gather(const NgramLookup& lookup, int table, const int32_t* tokens, const Tray& tray,
                      int first, int end) const {
  for (int row = first; cold_ && row < end; ++row)
    lookup.page_in(table, tokens + row * kMostNgramTokens);
  for (int row = first; row < end; ++row)
    lookup.gather(table, tokens + row * kMostNgramTokens, tray.entry(row));
}

void Gatherer::look_back() {
  rusage usage{};
  ::getrusage(RUSAGE_THREAD, &usage);
  const int64_t reads = usage.ru_majflt + usage.ru_inblock;
  cold_ = std::exchange(reads_, reads) != reads;
}

}  // namespace plait::cuda
