// Seeded weights in the formats that config.json declares. Matrices are only named here: the back
// end fills them on the device.
#include <utility>

#include "base/error.h"
#include "base/hash.h"
#include "checkpoint/weight_source.h"

namespace plait {
namespace {

class SeededWeights : public WeightSource {
 public:
  SeededWeights(uint64_t seed, Quantization declared)
      : seed_(seed), declared_(std::move(declared)) {}

  bool has(const std::string&) const override { return false; }

  WeightRows linear(const std::string& module, int rows, int cols, Precision precision) override {
    return {
        .name = module + ".weight",
        .format = precision == Precision::kFull ? WeightFormat::kBF16 : declared_.format_of(module),
        .cols = cols,
        .part = {.rows = rows}};
  }

  std::vector<WeightRows> stack(const std::string& tensor, int, int, int) override {
    check_failed("has(tensor)", __FILE__, __LINE__, tensor);
  }

  std::vector<float> values(const std::string& tensor, const Dims& dims,
                            DummyRange range) override {
    size_t count = 1;
    for (const int64_t dim : dims) count *= dim;
    const uint64_t key = *dummy_seed(tensor);
    std::vector<float> values(count);
    for (size_t i = 0; i < count; ++i) {
      values[i] = range.low + (range.high - range.low) * unit_interval(keyed_bits(key, i));
    }
    return values;
  }

  void allow_copy(const std::string&, const std::string&) override {}
  void refuse_unused() const override {}

  std::optional<uint64_t> dummy_seed(const std::string& name) const override {
    uint64_t key = seed_;
    for (const char c : name) key = keyed_bits(key, static_cast<unsigned char>(c));
    return key;
  }

 private:
  uint64_t seed_;
  Quantization declared_;
};

}  // namespace

std::unique_ptr<WeightSource> make_dummy_weights(uint64_t seed, const Quantization& declared) {
  if (declared.has_patterns) {
    throw ConfigError(
        "--load-format dummy cannot tell which modules are quantised, because quantization_config "
        "chooses them by pattern. List the exempt modules by name, or load the real weights.");
  }
  return std::make_unique<SeededWeights>(seed, declared);
}

}  // namespace plait
