#include "cli/watched_backend.h"

#include "trace/replay/forcer.h"
#include "trace/time/timer.h"
#include "trace/values/tracer.h"

namespace plait {

WatchedBackend::WatchedBackend(Backend& inner, const WatchFlags& flags, const Layout& layout,
                               int rank)
    : inner_(inner) {
  if (flags.forced) wrappers_.push_back(std::make_unique<trace::Forcer>(outermost()));
  if (flags.trace.wanted()) {
    wrappers_.push_back(std::make_unique<trace::Tracer>(outermost(), flags.trace, rank,
                                                        rank % layout.replica_ranks() == 0));
  }
  if (flags.timing.wanted()) wrappers_.push_back(std::make_unique<trace::Timer>(outermost(), rank));
}

WatchedBackend::~WatchedBackend() {
  while (!wrappers_.empty()) wrappers_.pop_back();
}

}  // namespace plait
