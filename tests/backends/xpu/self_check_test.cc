// The checks of start-up must pass a sound back end, and find each kind of planted fault.
#include "backends/xpu/self_check.h"

#include <gtest/gtest.h>

#include "backends/xpu/backend.h"
#include "trace/forwarding_backend.h"

namespace plait::xpu {
namespace {

// Tests set what it does to the ops.
class Faulty final : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  std::function<void(LinearArgs&)> before_linear = [](LinearArgs&) {};
  std::function<void(AttentionArgs&)> before_attention = [](AttentionArgs&) {};

  void linear(const LinearArgs& args) override {
    LinearArgs changed = args;
    if (!scratch().measuring()) before_linear(changed);
    ForwardingBackend::linear(changed);
  }

  void attention(const AttentionArgs& args) override {
    AttentionArgs changed = args;
    before_attention(changed);
    ForwardingBackend::attention(changed);
  }
};

class SelfCheck : public testing::Test {
 protected:
  void SetUp() override {
    if (const auto reason = unavailable_reason()) GTEST_SKIP() << *reason;
    trusted_ = make_backend({.portable = true});
    inner_ = make_backend();
    faulty_.emplace(*inner_);
    const std::vector<float> small(1024, 0x1p-14F);
    bias_ = inner_->device().upload(small.data(), std::span(small).size_bytes());
  }

  // Far too little for a product of floats to stand out.
  void nudge(LinearArgs& args) const { args.projection.bias = static_cast<float*>(bias_.get()); }

  static void expect_found(const std::optional<std::string>& fault, const std::string& words) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, fault.value_or("nothing was found"));
  }

  std::unique_ptr<Backend> trusted_;
  std::unique_ptr<Backend> inner_;
  std::optional<Faulty> faulty_;
  Buffer bias_;
};

TEST_F(SelfCheck, PassesASoundBackEnd) {
  EXPECT_EQ(find_difference(*faulty_, *trusted_), std::nullopt);
  EXPECT_EQ(find_replay_fault(*faulty_), std::nullopt);
}

TEST_F(SelfCheck, FindsAnOutputThatIsNeverWritten) {
  faulty_->before_linear = [](LinearArgs& args) {
    if (args.projection.weight->shape.e5m2) --args.projection.out.cols;
  };
  expect_found(find_difference(*faulty_, *trusted_), "E5M2");
}

TEST_F(SelfCheck, HoldsOnlyIntegersToTheSameBits) {
  faulty_->before_linear = [this](LinearArgs& args) { nudge(args); };
  expect_found(find_difference(*faulty_, *trusted_), "INT8 activations per token gives");
}

TEST_F(SelfCheck, FindsBitsThatDependOnTheBatch) {
  faulty_->before_linear = [this](LinearArgs& args) {
    if (args.x.rows == 1) nudge(args);
  };
  expect_found(find_difference(*faulty_, *trusted_), "BF16 gives other bits for 1 rows");
}

TEST_F(SelfCheck, FindsWrongAttention) {
  faulty_->before_attention = [](AttentionArgs& args) {
    if (args.batch->prompts.empty()) args.mask.window = kPageTokens;
  };
  expect_found(find_difference(*faulty_, *trusted_), "attention of generated rows");
}

TEST_F(SelfCheck, FindsAReplayThatDiffers) {
  faulty_->before_linear = [this, calls = 0](LinearArgs& args) mutable {
    if (++calls == 1) nudge(args);  // The one that is captured.
  };
  expect_found(find_replay_fault(*faulty_), "replay 1 of a product in BF16");
}

}  // namespace
}  // namespace plait::xpu
