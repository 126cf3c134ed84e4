// What layers are built through: it fetches their weights, puts them on the device, and keeps
// count.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/model_config.h"
#include "checkpoint/weight_source.h"
#include "models/format_choice.h"
#include "models/model.h"

namespace plait {

// How a matrix is used. This decides how much of it a token reads, and the size of dummy weights.
struct MatrixUse {
  bool gated = false;
  bool adds_to_residual = false;
  int count = 1;          // Experts.
  double share_read = 1;  // By one token.
};

struct WeightTotals {
  uint64_t parameters = 0;
  uint64_t parameters_per_token = 0;  // Of matrices.
  uint64_t bytes = 0;
  uint64_t bytes_per_token = 0;
  std::map<WeightFormat, uint64_t> matrix_bytes;
  std::vector<MatrixShape> formats;   // See ModelInfo.
  int converted = 0;                  // Modules, to FormatChoice::target.
  std::vector<std::string> expanded;  // Quantised tensors whose ops take only BF16.
};

// ", 752.4M parameters, 1.40 GiB of BF16"
std::string summarize(const WeightTotals& totals);

// A model is built twice by the same code. The first time there is no back end: every tensor is
// checked and counted, and the handles returned are empty.
class ModelBuilder {
 public:
  using Progress = std::function<void(uint64_t done_bytes)>;

  // Where the second build puts the weights, and the threads that read them.
  struct Destination {
    Backend& backend;
    ThreadPool& pool;
    Progress on_progress;
  };

  ModelBuilder(const ModelConfig& config, WeightSource& source, const FormatChoice& choice,
               const Destination* destination = nullptr, const Shard& shard = {});
  // For a drafter, which shares the model's state and memory, and has totals of its own. One with
  // files of its own is whole on every rank that has it.
  ModelBuilder(ModelBuilder& model, const ModelConfig& config, WeightSource& source);

  ModelBuilder(const ModelBuilder&) = delete;
  ModelBuilder& operator=(const ModelBuilder&) = delete;

  const ModelConfig& config() const { return config_; }
  const Shard& shard() const { return shard_; }
  WeightSource& source() { return source_; }
  bool reads_weights() const { return destination_ != nullptr; }

  WeightRows linear(const std::string& module, int rows, int cols,
                    Precision precision = Precision::kAny);
  // A module whose input is the residual stream.
  WeightRows reader(const std::string& module, int rows, Precision precision = Precision::kAny);
  // A module whose output is added to it.
  WeightRows writer(const std::string& module, int cols);
  // The matrices of one tensor [count, rows, cols].
  std::vector<WeightRows> stack(const std::string& tensor, int count, int rows, int cols);
  // `module`.bias, or nothing.
  std::vector<float> bias(const std::string& module, int size, bool present);

  // The parts' rows, stacked in order. Throws ConfigError if their formats differ.
  Matrix matrix(std::span<const WeightRows> parts, const MatrixUse& use = {});
  // Null if `values` is empty.
  template <typename T>
  const T* array(std::span<const T> values) {
    totals_.parameters += values.size();
    return static_cast<const T*>(upload(std::as_bytes(values)));
  }
  const float* floats(std::span<const float> values) { return array(values); }
  const float* floats(const std::string& tensor, const Dims& dims, DummyRange range);
  // Zero-centred in the families that store norms so.
  Norm norm(const std::string& module, int width, DummyRange range = {0.9F, 1.1F});

  Rope rope();

  StateId declare(const StateDecl& state);

  // A shard's info gets from the whole model's what its own layers cannot tell.
  void set_whole(const ModelInfo& whole) { whole_ = &whole; }
  void complete(ModelInfo& info) const;

  const std::vector<StateDecl>& states() const { return states_; }
  const WeightTotals& totals() const { return totals_; }
  // The memory behind every `floats` and `norm`.
  std::vector<Buffer> take_buffers() { return std::move(buffers_); }

 private:
  WeightRows in_chosen_format(WeightRows rows, Precision precision);
  const void* upload(std::span<const std::byte> bytes);
  void count(const MatrixShape& shape, const MatrixUse& use);
  float dummy_limit(int cols, const MatrixUse& use) const;
  float dummy_residual_gain() const;

  const ModelConfig& config_;
  WeightSource& source_;
  FormatChoice choice_;
  const Destination* destination_;
  Shard shard_;
  const ModelInfo* whole_ = nullptr;
  ModelBuilder* model_ = this;
  std::vector<StateDecl> states_;
  WeightTotals totals_;
  std::vector<Buffer> buffers_;
};

}  // namespace plait
