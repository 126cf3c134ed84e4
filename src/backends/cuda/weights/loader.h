// Brings matrices to the GPU. Host threads fill one pinned buffer while the GPU packs the other.
#pragma once

#include <array>
#include <memory>

#include "backends/cuda/queue.h"
#include "backends/cuda/weights/pack.h"

namespace plait::cuda {

class MatrixLoader {
 public:
  MatrixLoader(Queue& queue, Device& device) : queue_(queue), device_(device) {}

  Matrix load(const MatrixSource& source);

 private:
  struct Stage {
    Buffer memory;
    std::unique_ptr<Event> packed;
  };

  Matrix load_microscaled(const MatrixSource& source);
  Stage& free_stage();
  void load_parts(const MatrixSource& source, const Matrix& matrix, Plane plane);

  Queue& queue_;
  Device& device_;
  std::array<Stage, 2> stages_;
  size_t turn_ = 0;
};

}  // namespace plait::cuda
