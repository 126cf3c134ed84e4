#include "backends/cpu/backend.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "backends/cpu/inputs.h"
#include "backends/cpu/matmul.h"
#include "backends/cpu/ops.h"
#include "backends/cpu/panels.h"
#include "ops/host_backend.h"
#include "ops/host_device.h"

namespace plait::cpu {
namespace {

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(const Kernels& kernels, int threads)
      : pool_(threads), context_{kernels, pool_, scratch_} {}

  std::string_view name() const override { return "cpu"; }
  Device& device() override { return *device_; }
  Scratch& scratch() override { return scratch_; }

  Matrix load_matrix(const MatrixSource& source) override {
    if (!source.shape.microscaled) return cpu::load_matrix(context_, *device_, source);
    MatrixSource plain = source;
    plain.shape.gated = false;  // See Piece.
    return cpu::load_matrix(context_, *device_, plain);
  }
  std::string describe_kernel(const MatrixShape& shape) const override {
    return cpu::describe_kernel(context_.kernels, shape);
  }
  double measure_read_bytes_per_second() override;

  void embed(const EmbedArgs& args) override { cpu::embed(context_, args); }
  void gather_rows(const GatherRowsArgs& args) override { cpu::gather_rows(context_, args); }
  void rms_norm(const RmsNormArgs& args) override { cpu::rms_norm(context_, args); }
  void linear(const LinearArgs& args) override { cpu::linear(context_, args); }
  void attention(const AttentionArgs& args) override { cpu::attention(context_, args); }
  void gated_delta(const GatedDeltaArgs& args) override { cpu::gated_delta(context_, args); }
  void route(const RouteArgs& args) override { cpu::route(context_, args); }
  void experts(const ExpertsArgs& args) override { cpu::experts(context_, args); }
  void steer(const SteerArgs& args) override { cpu::steer(context_, args); }
  void sample(const SampleArgs& args) override { cpu::sample(context_, args); }
  void filter(const FilterArgs& args) override { cpu::filter(context_, args); }
  void score(const ScoreArgs& args) override { cpu::score(context_, args); }
  void norm_linear(const NormLinearArgs& args) override { cpu::norm_linear(context_, args); }

 private:
  ThreadPool& pool() override { return pool_; }
  void multiply(const Matrix& weight, std::span<const Piece> pieces, int rows) override;

  std::unique_ptr<Device> device_ = make_host_device();
  Scratch scratch_;
  ThreadPool pool_;
  Context context_;
};

void CpuBackend::multiply(const Matrix& weight, std::span<const Piece> pieces, int rows) {
  auto scope = scratch_.scope();
  const ProductInput input(context_, scope, rows, weight.shape);
  const std::span matmuls(scope.take_array<Matmul>(pieces.size()), pieces.size());
  if (scratch_.measuring()) return;
  int first = 0;
  for (size_t i = 0; i < pieces.size(); first += pieces[i++].x.rows) {
    const auto& [matrix, x, out] = pieces[i];
    matmuls[i] = {input.tiles.row_range(first, x.rows),
                  {.weight = &weight, .out = out},
                  Finish::kStore,
                  matrix};
  }
  const int shares = ceil_div(pool_.threads(), pieces.size());
  pool_.run(static_cast<int>(pieces.size()) * shares, [&](int task, int /*thread*/) {
    const Tensor& x = pieces[task / shares].x;
    for (int row = task % shares * x.rows / shares; row < (task % shares + 1) * x.rows / shares;
         ++row) {
      matmuls[task / shares].x.set_row(row, {x.row<uint16_t>(row)});
    }
  });
  cpu::multiply(context_, matmuls);
}

double CpuBackend::measure_read_bytes_per_second() {
  constexpr size_t kTaskBytes = 1 << 20;
  constexpr int kPasses = 4;
  const auto tasks = std::clamp<size_t>(device_->memory().free_bytes / 2 / kTaskBytes, 1, 1024);
  const Buffer buffer = device_->allocate(tasks * kTaskBytes);
  const auto part = [&](int task) {
    return static_cast<std::byte*>(buffer.get()) + task * kTaskBytes;
  };
  // Pages that were never written are all one page of zeros.
  pool_.run(tasks, [&](int task, int /*thread*/) { std::memset(part(task), 1, kTaskBytes); });
  double best = 0;
  for (int pass = 0; pass < kPasses; ++pass) {
    const auto start = std::chrono::steady_clock::now();
    pool_.run(tasks, [&](int task, int /*thread*/) {
      context_.kernels.read_through(part(task), kTaskBytes, pass % 2 == 1);
    });
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, static_cast<double>(tasks * kTaskBytes) / time.count());
  }
  return best;
}

const Kernels& find_kernels(const std::string& instruction_set) {
  std::string names;
  for (const Kernels& kernels : runnable_kernels()) {
    if (instruction_set.empty() || instruction_set == kernels.name) return kernels;
    names.append(names.empty() ? "" : ", ").append(kernels.name);
  }
  throw ConfigError("There are no " + instruction_set + " kernels for this CPU. Use one of " +
                    names + ".");
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels& kernels : runnable_kernels()) names.emplace_back(kernels.name);
  return names;
}

std::unique_ptr<Backend> make_backend(const Options& options) {
  if (options.threads < 0) {
    throw ConfigError("The thread count is " + std::to_string(options.threads) +
                      ". Give a positive one, or 0 for every usable core.");
  }
  return std::make_unique<CpuBackend>(find_kernels(options.instruction_set),
                                      options.threads > 0 ? options.threads : usable_cores());
}

}  // namespace plait::cpu
