// Seeded weights in the formats that config.json declares. Matrices are only named here: the back
// end fills them on the device.
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/format.h"
#include "base/hash.h"
#include "checkpoint/weight_source.h"

namespace plait {
namespace {

MatrixShape shape_of(const Scheme& scheme, int rows, int cols) {
  constexpr float kInputRange = 4;  // Dummy activations have a deviation of 1 or less.
  constexpr int kInputZero = -3;
  MatrixShape shape{.format = scheme.format, .rows = rows, .cols = cols, .e5m2 = scheme.e5m2};
  if (bits_of(scheme.format) == 8) shape.input.kind = scheme.input;
  if (shape.input.kind == InputRule::kStatic) {
    shape.input.scale = kInputRange / (scheme.format == WeightFormat::kInt8Row ? 127 : kE4M3Max);
    shape.input.zero = scheme.input_zero ? kInputZero : 0;
  }
  if (scheme.format == WeightFormat::kInt4) {
    shape.group = scheme.group > 0 ? std::min(scheme.group, cols) : cols;
    shape.zeros = scheme.zeros;
  }
  return shape;
}

class SeededWeights : public WeightSource {
 public:
  SeededWeights(uint64_t seed, Quantization declared)
      : seed_(seed), declared_(std::move(declared)) {}

  bool has(const std::string&) const override { return false; }
  Dims dims(const std::string&) const override { return {}; }

  WeightRows linear(const std::string& module, int rows, int cols, Precision precision) override {
    const Scheme scheme = declared_.scheme_of(module);
    // Releases leave these alone even where their lists do not say so.
    const bool plain = precision == Precision::kFull || (precision == Precision::kAsStored &&
                                                         scheme.format == WeightFormat::kFP8Block);
    return {.name = module + ".weight", .shape = shape_of(plain ? Scheme{} : scheme, rows, cols)};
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

  std::vector<int64_t> integers(const std::string&, int count) override {
    return std::vector<int64_t>(count);
  }

  TableOpener table(const std::string& tensor, const Dims& dims, DType dtype) override {
    return [tensor, dtype, bytes = static_cast<size_t>(dims.at(0) * dims.at(1)),
            key = *dummy_seed(tensor)] {
      if (bytes > static_cast<size_t>(::sysconf(_SC_PHYS_PAGES) / 4 * ::sysconf(_SC_PAGESIZE))) {
        throw ConfigError(
            str("A dummy {} would take {} of memory. Lower engram_vocab_size with --hf-overrides.",
                tensor, format_bytes(bytes)));
      }
      // Elements below 2 in size, and scales of 1.
      constexpr uint64_t kEachByte = 0x0101010101010101;
      const auto words = std::make_shared<std::vector<uint64_t>>(ceil_div(bytes, sizeof(uint64_t)));
      for (size_t i = 0; i < words->size(); ++i) {
        (*words)[i] =
            dtype == DType::kE8M0 ? 127 * kEachByte : keyed_bits(key, i) & 0xbf * kEachByte;
      }
      return std::shared_ptr<const std::byte>(words,
                                              reinterpret_cast<const std::byte*>(words->data()));
    };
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
  return std::make_unique<SeededWeights>(seed, declared);
}

}  // namespace plait
