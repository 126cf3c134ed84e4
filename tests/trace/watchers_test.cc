#include <gtest/gtest.h>

#include <array>

#include "backends/reference/backend.h"
#include "trace/activation_check.h"
#include "trace/profiler.h"

namespace plait {
namespace {

constexpr int kRows = 3;
constexpr int kWidth = 16;
constexpr int kExperts = 8;

bool every_step(const StepShape&) { return true; }

class FusedOpCounter final : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  void moe(const MoeArgs& args) override {
    ++calls;
    inner_.moe(args);
  }

  int calls = 0;
};

// One mixture of experts, on rows that are all alike.
class Watchers : public testing::Test {
 protected:
  Watchers() { inner_->scratch().reserve(inner_->device(), 1 << 16); }

  Matrix matrix(const MatrixShape& shape, float limit = 1) {
    return inner_->load_matrix({.shape = shape, .dummy = DummyWeights{1, limit}});
  }

  void run_step(Backend& backend, float input, float down_limit = 1) {
    const Matrix router = matrix({.rows = kExperts, .cols = kWidth});
    const Matrix gate_up = matrix({.count = kExperts, .rows = 16, .cols = kWidth, .gated = true});
    const Matrix down = matrix({.count = kExperts, .rows = kWidth, .cols = 8}, down_limit);
    const std::vector<float> gains(kWidth, 1);
    std::vector<uint16_t> x(kRows * kWidth, float_to_bf16(input));
    std::array<int32_t, kRows * 2> ids{};

    const StepHeader all_padding{};
    std::array<RowInfo, kRows> rows{};
    std::array<SeqInfo, kRows> seqs{};
    std::array<int32_t, kRows> sample_rows{};
    const Batch batch{
        {kRows, kRows, kRows, kRows, kRows}, {}, rows.data(), seqs.data(), sample_rows.data()};
    backend.begin_step({&all_padding, &batch});
    backend.moe({.x = Tensor::dense(x.data(), DType::kBF16, kRows, kWidth),
                 .norm = {gains.data(), 1e-6F},
                 .router = &router,
                 .routing = {.experts = kExperts, .top_k = 2},
                 .routed = {&gate_up, &down},
                 .ids = Tensor::dense(ids.data(), DType::kI32, kRows, 2)});
    backend.begin_step({&all_padding, &batch});  // While the matrices are still here.
  }

  std::unique_ptr<Backend> inner_ = reference::make_backend();
};

TEST_F(Watchers, FusedOpsStayFused) {
  FusedOpCounter counter(*inner_);
  Profiler profiler(counter, every_step);
  ActivationCheck check(profiler, every_step);
  run_step(check, 1);
  EXPECT_EQ(counter.calls, 1);
}

TEST_F(Watchers, TheProfilerSeesCollapsedRoutingAndCountsOnlyTheExpertsRead) {
  Profiler profiler(*inner_, every_step);
  run_step(profiler, 1);
  const PhaseProfile& decode = profiler.finish().decode;
  EXPECT_EQ(decode.experts.distinct, 2);
  EXPECT_DOUBLE_EQ(decode.experts.uniform, 8 * (1 - 0.75 * 0.75 * 0.75));
  ASSERT_EQ(decode.ops.size(), 2);
  const int weights = kExperts * kWidth + 2 * (16 + 8) * kWidth;
  EXPECT_EQ(decode.ops[1].cost.weight_bytes, 2 * weights);
  EXPECT_EQ(decode.ops[1].cost.flops, 2 * weights * kRows);
  EXPECT_GT(decode.ops[1].seconds, 0);
}

TEST_F(Watchers, TheProfilerAddsUpEachPartAndStartsEachStepInNone) {
  Profiler profiler(*inner_, every_step);
  const std::vector<float> gains(kMicroGroup, 1);
  std::vector<uint16_t> values(2 * kMicroGroup);
  const Tensor both = Tensor::dense(values.data(), DType::kBF16, 2, kMicroGroup);
  const auto normalize = [&] {
    profiler.mx_norm({both.row_range(0, 1), {gains.data(), 1}, both.row_range(1, 1)});
  };
  const StepHeader nothing{};
  const Batch batch;
  for (int step = 0; step < 2; ++step) {
    profiler.begin_step({&nothing, &batch});
    normalize();
    for (const char* part : {"lower", "upper", "lower"}) {
      profiler.begin_phase(part);
      normalize();
    }
  }
  const PhaseProfile& decode = profiler.finish().decode;
  const std::vector<OpProfile> parts = decode.parts();
  ASSERT_EQ(parts.size(), 2);
  EXPECT_EQ(parts[0].label, "lower");
  EXPECT_EQ(parts[0].calls, 4);
  EXPECT_EQ(parts[1].label, "upper");
  EXPECT_EQ(parts[1].calls, 2);
  EXPECT_EQ(decode.total().calls, 10);
  EXPECT_GT(parts[1].seconds, 0);
  EXPECT_LT(parts[0].seconds + parts[1].seconds, decode.total().seconds);
}

TEST_F(Watchers, TheCheckFindsNaNsAndABlockThatAddsNothing) {
  const auto fault = [&](float input, float down_limit) {
    ActivationCheck check(*inner_, every_step);
    run_step(check, input, down_limit);
    return check.report().fault;
  };
  EXPECT_EQ(fault(1, 1), "");
  EXPECT_EQ(fault(NAN, 1), "output 1, of moe on 3 rows, is not finite");
  EXPECT_EQ(fault(1, 0), "output 1, of moe on 3 rows, is zero");
}

}  // namespace
}  // namespace plait
