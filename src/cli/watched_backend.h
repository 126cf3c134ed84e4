// A back end inside the watchers that the flags ask for. Without any, it is that back end itself.
#pragma once

#include <memory>
#include <vector>

#include "cli/watch_flags.h"
#include "parallel/layout.h"

namespace plait {

class WatchedBackend {
 public:
  WatchedBackend(Backend& inner, const WatchFlags& flags, const Layout& layout, int rank);
  ~WatchedBackend();
  WatchedBackend(const WatchedBackend&) = delete;
  WatchedBackend& operator=(const WatchedBackend&) = delete;

  Backend& outermost() { return wrappers_.empty() ? inner_ : *wrappers_.back(); }

 private:
  Backend& inner_;
  std::vector<std::unique_ptr<Backend>> wrappers_;
};

}  // namespace plait
