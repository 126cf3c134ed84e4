// Times ops through the Backend interface. A family of ops is one file that defines a Family.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "ops/backend.h"

namespace plait::bench {

// The least that one launch must do.
struct Cost {
  double bytes = 0;
  double flops = 0;
};

// One row of the table, and the device memory that it works on. All of that holds random, finite
// numbers: a GPU draws less power, and so runs faster, on zeros.
class Case {
 public:
  Case(Backend& backend, std::string name);

  Backend& backend() const { return backend_; }

  // Reads as BF16 or as F32, uniform between -1 and 1.
  void* random_bytes(size_t bytes);
  Tensor random(int rows, int cols, DType dtype = DType::kBF16);
  Matrix random_matrix(const MatrixShape& shape);
  const float* floats(const std::vector<float>& values) { return upload(values); }

  template <typename T>
  T* upload(const std::vector<T>& values) {
    return static_cast<T*>(upload_bytes(values.data(), values.size() * sizeof(T)));
  }

  // How many copies of `bytes` to rotate among, so that no launch finds its own in a cache.
  static int cold_copies(double bytes);

  // Prints the median time of `launch(copy)`, in a chain that goes round the copies and is replayed
  // from a graph. So the time includes the gap between dependent launches, as in a forward pass.
  void time(const Cost& cost, int copies, const std::function<void(int copy)>& launch);

 private:
  void* upload_bytes(const void* from, size_t bytes);

  Backend& backend_;
  std::string name_;
  std::vector<Buffer> buffers_;
  uint64_t seed_ = 0;
};

// Runs the cases that the command line picks.
class Suite {
 public:
  Suite(Backend& backend, std::vector<std::string> filters);

  void add(const std::string& name, const std::function<void(Case&)>& body);
  int cases_run() const { return cases_run_; }

 private:
  Backend& backend_;
  std::vector<std::string> filters_;
  int cases_run_ = 0;
};

// Define one at namespace scope, with a function that adds the family's cases.
class Family {
 public:
  using AddCases = void (*)(Suite&);

  explicit Family(AddCases add_cases) { all().push_back(add_cases); }
  static std::vector<AddCases>& all();
};

}  // namespace plait::bench
