// What the program and its SYCL module (backends/xpu/sycl) know of each other. The module is built
// by another compiler, and finds base/ and ops/ in the program that loads it.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ops/backend.h"

namespace plait::xpu {

// A SYCL device that can run the kernels.
struct Card {
  std::string name;
  bool is_gpu = false;
  bool matrix_engines = false;  // Of the kind that is 16 lanes wide.
  bool graphs = false;
};

class CardBackend : public Backend {
 public:
  // Runs `work` on the calling thread, between the ops before and after it. During a capture it is
  // kept for each replay instead. The ops before it may still be running.
  virtual void interject(std::function<void()> work) = 0;
};

class Module {
 public:
  virtual ~Module() = default;

  // Intel's GPUs, or if there are none and `or_cpu` is set, the CPU.
  virtual std::vector<Card> cards(bool or_cpu) const = 0;
  // One of cards(true), with only those of its features that `use` has.
  virtual std::unique_ptr<CardBackend> open(int index, const Card& use) const = 0;
};

}  // namespace plait::xpu

// The module's entry.
extern "C" const plait::xpu::Module* plait_xpu_module();
