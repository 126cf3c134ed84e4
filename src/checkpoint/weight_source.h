// Weights by name, from a checkpoint's files or made up.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/quantization.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/weight_rows.h"

namespace plait {

// What may become of a module's format.
enum class Precision : uint8_t {
  kAny,
  kAsStored,  // It is sensitive or small, and so is not quantised at load.
  kFull,      // It chooses or looks up, and its op takes only BF16.
};

// Where dummy values are drawn from, uniformly.
struct DummyRange {
  float low = 0;
  float high = 0;
};

// Opens a table, which stays valid for as long as the result is held.
using TableOpener = std::function<std::shared_ptr<const std::byte>()>;

// Each request throws ConfigError unless the tensor is there, with that shape and a usable type.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  virtual bool has(const std::string& tensor) const = 0;
  // Of a tensor that it `has`.
  virtual Dims dims(const std::string& tensor) const = 0;
  // The matrix [rows, cols] of `module`, in the format that it is stored in.
  virtual WeightRows linear(const std::string& module, int rows, int cols, Precision precision) = 0;
  // The matrices of one tensor [count, rows, cols]. Only for a tensor that it `has`.
  virtual std::vector<WeightRows> stack(const std::string& tensor, int count, int rows,
                                        int cols) = 0;
  // A small tensor, widened to FP32.
  virtual std::vector<float> values(const std::string& tensor, const Dims& dims,
                                    DummyRange range) = 0;
  // A list of integers. Dummy ones are 0.
  virtual std::vector<int64_t> integers(const std::string& tensor, int count) = 0;
  // A tensor of E4M3 or E8M0 that stays on the host, and is read a row at a time.
  virtual TableOpener table(const std::string& tensor, const Dims& dims, DType dtype) = 0;
  // Accepts a tensor that is not needed, or its absence.
  virtual void skip(const std::string& /*tensor*/) {}
  // Accepts `tensor` if it is absent or repeats `original`.
  virtual void allow_copy(const std::string& tensor, const std::string& original) = 0;
  // Refuses a tensor that has not been asked for, unless it belongs to a part that Plait skips.
  virtual void refuse_unused() const = 0;
  // Gives back the memory that reading has taken so far.
  virtual void release_pages() const {}
  // Present when the weights are to be made on the device.
  virtual std::optional<uint64_t> dummy_seed(const std::string& name) const = 0;
};

// Throws ConfigError. Rows that it hands out point into its mapped files.
std::unique_ptr<WeightSource> open_stored_weights(const std::string& folder,
                                                  const Quantization& declared);

// A tensor's values depend on the seed and on its name.
std::unique_ptr<WeightSource> make_dummy_weights(uint64_t seed, const Quantization& declared);

}  // namespace plait
