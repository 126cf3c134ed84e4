// A back end that looks at what another's ops compute. Zeros and NaNs can run faster than real
// numbers, and they send every row to the same experts, so a benchmark must rule them out.
#pragma once

#include <functional>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "trace/forwarding_backend.h"

namespace plait {

struct ActivationReport {
  int outputs = 0;
  double least_rms = std::numeric_limits<double>::infinity();
  double greatest_rms = 0;
  std::string fault;  // The first output that was zero or not finite, or empty.
};

// Reads a few rows of each mixer's and projection's output, and of what each block adds to the
// residual. It waits for the device to do so, and steps cannot be captured.
class ActivationCheck final : public ForwardingBackend {
 public:
  // Only the steps that `wanted` accepts are looked at.
  ActivationCheck(Backend& inner, std::function<bool(const StepShape&)> wanted);

  const ActivationReport& report() const { return report_; }

  void begin_step(const BeginStepArgs& args) override;
  void take_drafts(const TakeDraftsArgs& args) override;
  void linear(const LinearArgs& args) override;
  void attention(const AttentionArgs& args) override;
  void gated_delta(const GatedDeltaArgs& args) override;
  void experts(const ExpertsArgs& args) override;
  void norm_linear(const NormLinearArgs& args) override;
  void mlp(const MlpArgs& args) override;
  void moe(const MoeArgs& args) override;
  void mx_linear(const MxLinearArgs& args) override;
  void mx_experts(const MxExpertsArgs& args) override;
  void sparse_attention(const SparseAttentionArgs& args) override;
  void all_reduce(const AllReduceArgs& args) override;

 private:
  std::vector<float> read(const Tensor& tensor);
  // Judges `tensor`, less `before` if that is not empty.
  void look(std::string_view op, const Tensor& tensor, const std::vector<float>& before = {});

  std::function<bool(const StepShape&)> wanted_;
  bool looking_ = false;
  int most_rows_ = 0;  // Those after the first padding row are not read.
  ActivationReport report_;
};

}  // namespace plait
