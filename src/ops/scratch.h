// The stack of device memory that a forward pass and its ops work in.
#pragma once

#include <cstddef>

#include "base/tensor.h"
#include "ops/device.h"

namespace plait {

// Sized by dry runs of the real forward pass: while `measuring()`, addresses are made up, and an op
// takes what it would need and returns without touching memory. So what an op takes must depend on
// host-known shapes alone, and must not shrink when rows or sequences are added.
class Scratch {
 public:
  // Gives back, when it ends, all that was taken since it began.
  class Scope {
   public:
    explicit Scope(Scratch& scratch) : scratch_(scratch), mark_(scratch.used_) {}
    ~Scope() { scratch_.used_ = mark_; }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

    // Contents are undefined. Aligned to 256 bytes.
    template <typename T>
    T* take_array(size_t count) {
      return static_cast<T*>(scratch_.take_bytes(count * sizeof(T)));
    }

    // Each row starts on a multiple of 16 bytes.
    Tensor take(int rows, int cols, DType dtype = DType::kBF16);

   private:
    Scratch& scratch_;
    size_t mark_;
  };

  Scope scope() { return Scope(*this); }

  // Drops the memory, and starts recording the peak.
  void start_measuring();
  bool measuring() const { return measuring_; }
  size_t peak_bytes() const { return peak_; }

  // Ends measuring. Taking more than `bytes` afterwards stops the process.
  void reserve(Device& device, size_t bytes);

 private:
  void* take_bytes(size_t bytes);

  Buffer memory_;
  size_t capacity_ = 0;
  size_t used_ = 0;
  size_t peak_ = 0;
  bool measuring_ = false;
};

}  // namespace plait
