#include "backends/xpu/self_check.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/format.h"
#include "ops/dummy.h"

namespace plait::xpu {
namespace {

// No size fills its last tile, block or page.
constexpr int kRows = 70;
constexpr int kCols = 1064;
constexpr int kOutputs = 72;
constexpr AttentionShape kAttention{.heads = 6, .kv_heads = 2, .head_dim = 128};

// An op on the first rows of x, to as many of `out`.
struct Probe {
  std::string name;
  float tolerance;  // As a share of the largest result.
  int out_cols;
  DType out_dtype;
  std::function<void(Tensor x, Tensor out)> op;
};

// The probes of one back end, and their memory.
class Bench {
 public:
  explicit Bench(Backend& backend) : backend_(backend), device_(backend.device()) {
    x_ = Tensor::dense(take<uint16_t>(kRows * kCols), DType::kBF16, kRows, kCols);
    out_ = take<float>(kRows * kCols);
    constexpr InputRule kWide{InputRule::kBF16};
    add_product({WeightFormat::kBF16, 1, kOutputs, kCols});
    add_product({WeightFormat::kFP8Block, 1, kOutputs, kCols});
    add_product({.format = WeightFormat::kFP8Row, .rows = kOutputs, .cols = kCols, .e5m2 = true});
    add_product({WeightFormat::kInt8Row, 1, kOutputs, kCols});
    add_product({WeightFormat::kInt8Row, 1, kOutputs, kCols, false, kWide});
    for (const DType cache : {DType::kBF16, DType::kF8E4M3}) {
      add_attention(cache, false);
      add_attention(cache, true);
    }
    Scratch& scratch = backend.scratch();
    scratch.start_measuring();
    for (const Probe& probe : probes_) launch(probe, kRows);
    scratch.reserve(device_, scratch.peak_bytes());
    set_inputs(0);
  }

  const std::vector<Probe>& probes() const { return probes_; }

  void set_inputs(uint64_t seed) {
    std::vector<uint16_t> values(size_t{kRows} * kCols);
    for (size_t i = 0; i < values.size(); ++i) values[i] = float_to_bf16(dummy_unit(seed, i));
    device_.copy(x_.data, values.data(), std::span(values).size_bytes());
  }

  void launch(const Probe& probe, int rows) const {
    probe.op(x_.row_range(0, rows), Tensor::dense(out_, probe.out_dtype, rows, probe.out_cols));
  }

  // What `work` leaves in the probe's output, which is NaN before.
  std::vector<float> results(const Probe& probe, int rows,
                             const std::function<void()>& work) const {
    std::vector<float> values(size_t{1} * rows * probe.out_cols);
    std::vector<std::byte> bytes(values.size() * size_of(probe.out_dtype));
    device_.fill(out_, 0xff, bytes.size());
    work();
    device_.copy(bytes.data(), out_, bytes.size());
    device_.synchronize();
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = load_as_float(bytes.data(), probe.out_dtype, i);
    return values;
  }

  std::vector<float> run(const Probe& probe, int rows) const {
    return results(probe, rows, [&] { launch(probe, rows); });
  }

 private:
  template <typename T>
  T* take(size_t count) {
    return static_cast<T*>(buffers_.emplace_back(device_.allocate(count * sizeof(T))).get());
  }

  template <typename T>
  T* constant(const std::vector<T>& values) {
    T* copy = take<T>(values.size());
    device_.copy(copy, values.data(), std::span(values).size_bytes());
    return copy;
  }

  // Each addition may lose a unit in the last place, unless it is of integers.
  void add_product(const MatrixShape& shape) {
    const bool exact = shape.format == WeightFormat::kInt8Row && shape.quantizes_input();
    const Matrix matrix = backend_.load_matrix({.shape = shape, .dummy = DummyWeights{1, 1}});
    probes_.push_back({"a product in " + describe_format(shape), exact ? 0 : kCols * 0x1p-23F,
                       kOutputs, DType::kF32, [this, matrix](Tensor x, Tensor out) {
                         backend_.linear({x, {.weight = &matrix, .out = out}});
                       }});
  }

  // The rows are one sequence, from its start. A probability or a result may round the other way.
  void add_attention(DType cache, bool generating) {
    AttentionShape shape = kAttention;
    shape.cache_dtype = cache;
    const StateLayout layout({shape.cache()});
    std::vector<RowInfo> rows(kRows);
    for (int i = 0; i < kRows; ++i) rows[i] = {.position = i};
    std::vector<SeqInfo> lengths(kRows);
    for (int i = 0; i < kRows; ++i) lengths[i] = {.rows = i + 1};
    const Batch whole{.rows = constant(rows),
                      .seqs = constant(lengths),
                      .slots = {.pages = constant<int32_t>({1, 0}),
                                .arena = take<std::byte>(2 * layout.block_bytes()),
                                .block_bytes = static_cast<int64_t>(layout.block_bytes()),
                                .max_pages = 2}};
    const int queries = shape.heads * shape.head_dim;
    const int keys = shape.kv_heads * shape.head_dim;
    const auto op = [=, this, pages = layout.paged(0)](Tensor x, Tensor out) {
      Batch batch = whole;
      batch.shape = {x.rows, 1, generating ? x.rows : 0, generating ? 1 : 0};
      batch.seqs += x.rows - 1;
      if (!generating) batch.prompts = {&lengths[x.rows - 1], 1};
      backend_.attention({.batch = &batch,
                          .shape = shape,
                          .q = x.col_range(0, queries),
                          .k = x.col_range(queries, keys),
                          .v = x.col_range(8, keys),
                          .scale = 0.5F,
                          .cache = pages,
                          .out = out});
    };
    probes_.push_back(
        {str("attention of {} rows over {}", generating ? "generated" : "prompt", name_of(cache)),
         0x1p-6F, queries, DType::kBF16, op});
  }

  Backend& backend_;
  Device& device_;
  std::vector<Buffer> buffers_;
  Tensor x_;
  void* out_;
  std::vector<Probe> probes_;
};

bool starts_with_bits(const std::vector<float>& all, const std::vector<float>& first) {
  return std::memcmp(all.data(), first.data(), std::span(first).size_bytes()) == 0;
}

}  // namespace

std::optional<std::string> find_difference(Backend& candidate, Backend& trusted) {
  const Bench tried(candidate);
  const Bench judge(trusted);
  for (size_t i = 0; i < tried.probes().size(); ++i) {
    const Probe& probe = tried.probes()[i];
    const std::vector<float> got = tried.run(probe, kRows);
    const std::vector<float> want = judge.run(judge.probes()[i], kRows);
    const auto [least, most] = std::ranges::minmax(want);
    const auto [wrong, right] = std::ranges::mismatch(got, want, [&](float a, float b) {
      return std::fabs(a - b) <= probe.tolerance * std::max(-least, most);
    });
    if (wrong != got.end()) return str("{} gives {} in place of {}", probe.name, *wrong, *right);
    for (const int rows : {1, 11}) {
      if (!starts_with_bits(got, tried.run(probe, rows)))
        return str("{} gives other bits for {} rows than for {}", probe.name, rows, kRows);
    }
  }
  return std::nullopt;
}

std::optional<std::string> find_replay_fault(Backend& backend) {
  constexpr int kFewRows = 3;
  Bench bench(backend);
  for (const Probe& probe : bench.probes()) {
    const auto graph = backend.device().capture([&] { bench.launch(probe, kFewRows); });
    if (!graph) return "nothing can be captured";
    for (const int replay : {1, 2}) {
      bench.set_inputs(replay);
      const std::vector<float> got = bench.results(probe, kFewRows, [&] { graph->replay(); });
      if (!starts_with_bits(got, bench.run(probe, kFewRows)))
        return str("replay {} of {} gives other bits than the op itself", replay, probe.name);
    }
  }
  return std::nullopt;
}

}  // namespace plait::xpu
