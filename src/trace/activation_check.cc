#include "trace/activation_check.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/format.h"

namespace plait {

ActivationCheck::ActivationCheck(Backend& inner, std::function<bool(const StepShape&)> wanted)
    : ForwardingBackend(inner), wanted_(std::move(wanted)) {}

void ActivationCheck::begin_step(const BeginStepArgs& args) {
  looking_ = !scratch().measuring() && wanted_(args.batch->shape);
  most_rows_ = std::numeric_limits<int>::max();
  inner_.begin_step(args);
}

void ActivationCheck::take_drafts(const TakeDraftsArgs& args) {
  inner_.take_drafts(args);
  if (!looking_) return;
  std::vector<RowInfo> rows(args.batch.shape.rows);
  device().copy(rows.data(), args.batch.rows, rows.size() * sizeof(RowInfo));
  device().synchronize();
  most_rows_ =
      static_cast<int>(std::ranges::find(rows, kPaddingSlot, &RowInfo::slot) - rows.begin());
}

void ActivationCheck::linear(const LinearArgs& args) {
  const auto before = args.accumulate ? read(args.projection.out) : std::vector<float>();
  const std::vector<float> x = read(args.x);
  inner_.linear(args);
  // A compressor hands on zeros for a row whose group is still open.
  if (std::ranges::any_of(x, [](float value) { return value != 0; }))
    look("linear", args.projection.out, before);
}

void ActivationCheck::attention(const AttentionArgs& args) {
  inner_.attention(args);
  if (!args.q.empty()) look("attention", args.out);
}

void ActivationCheck::gated_delta(const GatedDeltaArgs& args) {
  inner_.gated_delta(args);
  look("gated_delta", args.out);
}

void ActivationCheck::experts(const ExpertsArgs& args) {
  const auto before = read(args.residual);
  inner_.experts(args);
  look("experts", args.residual, before);
}

void ActivationCheck::norm_linear(const NormLinearArgs& args) {
  inner_.norm_linear(args);
  for (const Projection& projection : args.projections) look("norm_linear", projection.out);
}

void ActivationCheck::mlp(const MlpArgs& args) {
  const auto before = read(args.x);
  inner_.mlp(args);
  look("mlp", args.x, before);
}

void ActivationCheck::moe(const MoeArgs& args) {
  const auto before = read(args.x);
  inner_.moe(args);
  if (args.part.empty()) look("moe", args.x, before);
}

void ActivationCheck::mx_linear(const MxLinearArgs& args) {
  inner_.mx_linear(args);
  look("mx_linear", args.out);
}

void ActivationCheck::mx_experts(const MxExpertsArgs& args) {
  inner_.mx_experts(args);
  look("mx_experts", args.out);
}

void ActivationCheck::sparse_attention(const SparseAttentionArgs& args) {
  inner_.sparse_attention(args);
  if (!args.q.empty() && args.log_masses.empty()) look("sparse_attention", args.out);
}

// A rank's own part may well be zero.
void ActivationCheck::all_reduce(const AllReduceArgs& args) {
  const auto before = args.accumulate ? read(args.out) : std::vector<float>();
  inner_.all_reduce(args);
  look("all_reduce", args.out, before);
}

// Evenly spaced rows, ending with the last.
std::vector<float> ActivationCheck::read(const Tensor& tensor) {
  constexpr int kRows = 4;
  if (!looking_) return {};
  const int present = std::min(tensor.rows, most_rows_);
  const int rows = std::min(present, kRows);
  const size_t row_bytes = tensor.cols * size_of(tensor.dtype);
  std::vector<std::byte> bytes(rows * row_bytes);
  for (int i = 0; i < rows; ++i) {
    device().copy(&bytes[i * row_bytes], tensor.row<void>((i + 1) * present / rows - 1), row_bytes);
  }
  device().synchronize();
  std::vector<float> values(static_cast<size_t>(rows) * tensor.cols);
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = load_as_float(bytes.data(), tensor.dtype, i);
  return values;
}

void ActivationCheck::look(std::string_view op, const Tensor& tensor,
                           const std::vector<float>& before) {
  if (!looking_) return;
  const std::vector<float> values = read(tensor);
  double squares = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    const double value = double{values[i]} - (before.empty() ? 0 : before[i]);
    squares += value * value;
  }
  const double rms = std::sqrt(squares / static_cast<double>(values.size()));
  report_.outputs += 1;
  report_.least_rms = std::min(report_.least_rms, rms);
  report_.greatest_rms = std::max(report_.greatest_rms, rms);
  if (report_.fault.empty() && !(std::isfinite(rms) && rms > 0)) {
    report_.fault = str("output {}, of {} on {} rows, is {}", report_.outputs, op, tensor.rows,
                        rms == 0 ? "zero" : "not finite");
  }
}

}  // namespace plait
