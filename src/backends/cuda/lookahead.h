// Learns, from one forward pass, which weights the next one will want after an expert layer.
//
// Memory idles while a lone row waits for its router, since no expert can be fetched before that.
// The following layer's input projection is known all along, and can be brought to L2 meanwhile.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <unordered_map>
#include <utility>

#include "ops/weights.h"

namespace plait::cuda {

struct Prefetch {
  static constexpr int kChunkBytes = 4096;

  const std::byte* data = nullptr;
  int bytes = 0;  // Whole chunks.
};

class Lookahead {
 public:
  // Returns up to `most_bytes` of the matrix that followed this router last time.
  Prefetch at_router(const Matrix& router, int most_bytes) {
    last_router_ = router.elements.get();
    const auto found = followers_.find(last_router_);
    const Buffer elements = found == followers_.end() ? nullptr : found->second.elements.lock();
    if (!elements) return {};
    return {static_cast<const std::byte*>(elements.get()),
            static_cast<int>(std::min<uint64_t>(found->second.bytes, most_bytes)) &
                -Prefetch::kChunkBytes};
  }

  void at_projection(const Matrix& weight) {
    if (last_router_ == nullptr) return;
    const uint64_t bytes =
        uint64_t{1} * weight.shape.rows * weight.shape.cols * bits_of(weight.shape.format) / 8;
    followers_[std::exchange(last_router_, nullptr)] = {weight.elements, bytes};
  }

 private:
  struct Follower {
    std::weak_ptr<void> elements;
    uint64_t bytes = 0;
  };

  const void* last_router_ = nullptr;
  std::unordered_map<const void*, Follower> followers_;
};

}  // namespace plait::cuda
