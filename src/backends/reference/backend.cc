#include "backends/reference/backend.h"

#include <numeric>

#include "backends/reference/matrix.h"
#include "backends/reference/ops.h"
#include "ops/host_backend.h"
#include "ops/host_device.h"

namespace plait::reference {
namespace {

class ReferenceBackend final : public HostBackend {
 public:
  std::string_view name() const override { return "reference"; }
  Device& device() override { return *device_; }
  Scratch& scratch() override { return scratch_; }

  bool multiplies(const MatrixShape& /*shape*/) const override { return true; }
  Matrix load_matrix(const MatrixSource& source) override { return reference::load_matrix(source); }

  double measure_read_bytes_per_second() override {
    const std::vector<uint64_t> words(size_t{1} << 25, 1);
    const auto start = device_->make_event();
    const auto end = device_->make_event();
    start->record();
    PLAIT_CHECK(std::reduce(words.begin(), words.end()) == words.size());
    end->record();
    return static_cast<double>(std::span(words).size_bytes()) / end->seconds_since(*start);
  }

  void embed(const EmbedArgs& args) override { run(reference::embed, args); }
  void gather_rows(const GatherRowsArgs& args) override { run(reference::gather_rows, args); }
  void rms_norm(const RmsNormArgs& args) override { run(reference::rms_norm, args); }
  void linear(const LinearArgs& args) override { run(reference::linear, args); }
  void attention(const AttentionArgs& args) override { run(reference::attention, args); }
  void gated_delta(const GatedDeltaArgs& args) override { run(reference::gated_delta, args); }
  void route(const RouteArgs& args) override { run(reference::route, args); }
  void experts(const ExpertsArgs& args) override { run(reference::experts, args); }
  void steer(const SteerArgs& args) override { run(reference::steer, args); }
  void sample(const SampleArgs& args) override { run(reference::sample, args); }
  void filter(const FilterArgs& args) override { run(reference::filter, args); }
  void score(const ScoreArgs& args) override { run(reference::score, args); }

 private:
  ThreadPool& pool() override { return pool_; }

  void multiply(const Matrix& weight, std::span<const Piece> pieces, int /*rows*/) override {
    if (scratch_.measuring()) return;
    for (const auto& [matrix, x, out] : pieces) {
      std::vector<Vector> inputs(x.rows);
      for (int row = 0; row < x.rows; ++row) inputs[row] = read_row(x, row);
      const std::vector<Vector> outputs = raw_products(weight, matrix, std::move(inputs));
      for (int row = 0; row < x.rows; ++row) write_row(out, row, outputs[row]);
    }
  }

  // No op here takes scratch, so a dry run has nothing to do.
  template <typename Args>
  void run(void (*op)(const Args&), const Args& args) {
    if (!scratch_.measuring()) op(args);
  }

  std::unique_ptr<Device> device_ = make_host_device();
  Scratch scratch_;
  ThreadPool pool_{usable_cores()};
};

}  // namespace

std::unique_ptr<Backend> make_backend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace plait::reference
