#include "backends/cuda/backend.h"

#include "backends/cuda/device.h"
#include "backends/cuda/kernels.h"
#include "backends/cuda/ngrams/feeder.h"
#include "backends/cuda/ranks/nccl.h"
#include "backends/cuda/weights/loader.h"
#include "base/error.h"
#include "base/format.h"

namespace plait::cuda {
namespace {

constexpr int kOldestMajor = 8;

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const Options& options)
      : queue_(options.portable), feeder_(queue_, device_, options.shared) {}

  Queue& queue() { return queue_; }

  std::string_view name() const override { return "cuda"; }
  Device& device() override { return device_; }
  Scratch& scratch() override { return queue_.scratch(); }

  Matrix load_matrix(const MatrixSource& source) override { return loader_.load(source); }
  std::string describe_kernel(const MatrixShape& shape) const override {
    if (shape.microscaled) {
      return str("{} in BF16, expanded in registers", queue_.hopper() ? "wgmma" : "mma.sync");
    }
    const PackedMatrix packed = PackedMatrix::of({.shape = shape});
    if (packed.expanded) return "mma.sync in BF16, expanded in registers";
    const Operand type = packed.input.type;
    if (type == Operand::kFP8 && !queue_.hopper()) return "mma.sync in F16, widened in registers";
    return str("{} in {}", queue_.hopper() ? "wgmma" : "mma.sync",
               type == Operand::kBF16  ? "BF16"
               : type == Operand::kFP8 ? "FP8"
                                       : "INT8");
  }
  double measure_read_bytes_per_second() override {
    return device_.measure_read_bytes_per_second();
  }

  void begin_step(const BeginStepArgs& args) override { cuda::begin_step(queue_, args); }
  void narrow_step(const NarrowStepArgs& args) override { cuda::narrow_step(queue_, args); }
  void embed(const EmbedArgs& args) override { cuda::embed(queue_, args); }
  void gather_rows(const GatherRowsArgs& args) override { cuda::gather_rows(queue_, args); }
  void rms_norm(const RmsNormArgs& args) override { cuda::rms_norm(queue_, args); }
  void linear(const LinearArgs& args) override { cuda::linear(queue_, args); }
  void attention(const AttentionArgs& args) override { cuda::attention(queue_, args); }
  void gated_delta(const GatedDeltaArgs& args) override { cuda::gated_delta(queue_, args); }
  void route(const RouteArgs& args) override { cuda::route(queue_, args); }
  void experts(const ExpertsArgs& args) override { cuda::experts(queue_, args); }
  void steer(const SteerArgs& args) override { cuda::steer(queue_, args); }
  void sample(const SampleArgs& args) override { cuda::sample(queue_, args); }
  void filter(const FilterArgs& args) override { cuda::filter(queue_, args); }
  void score(const ScoreArgs& args) override { cuda::score(queue_, args); }
  void begin_drafts(const BeginDraftsArgs& args) override { cuda::begin_drafts(queue_, args); }
  void take_drafts(const TakeDraftsArgs& args) override { cuda::take_drafts(queue_, args); }
  void accept(const AcceptArgs& args) override { cuda::accept(queue_, args); }
  void look_up(const LookUpArgs& args) override { cuda::look_up(queue_, args); }
  void shift_rows(const ShiftRowsArgs& args) override { cuda::shift_rows(queue_, args); }
  void block_conv(const BlockConvArgs& args) override { cuda::block_conv(queue_, args); }
  void spread_logits(const SpreadLogitsArgs& args) override { cuda::spread_logits(queue_, args); }
  void select_drafts(const SelectDraftsArgs& args) override { cuda::select_drafts(queue_, args); }
  void add_logits(const AddLogitsArgs& args) override { cuda::add_logits(queue_, args); }
  void mx_norm(const MxNormArgs& args) override { cuda::mx_norm(queue_, args); }
  void mx_linear(const MxLinearArgs& args) override { cuda::mx_linear(queue_, args); }
  void mx_experts(const MxExpertsArgs& args) override { cuda::mx_experts(queue_, args); }
  void mix_streams(const MixStreamsArgs& args) override { cuda::mix_streams(queue_, args); }
  void gate_streams(const GateStreamsArgs& args) override { cuda::gate_streams(queue_, args); }
  void pool_groups(const PoolGroupsArgs& args) override { cuda::pool_groups(queue_, args); }
  void store_entries(const StoreEntriesArgs& args) override { cuda::store_entries(queue_, args); }
  void turn_queries(const TurnQueriesArgs& args) override { cuda::turn_queries(queue_, args); }
  void score_entries(const ScoreEntriesArgs& args) override { cuda::score_entries(queue_, args); }
  void choose_entries(const ChooseEntriesArgs& args) override {
    cuda::choose_entries(queue_, args);
  }
  void sparse_attention(const SparseAttentionArgs& args) override {
    cuda::sparse_attention(queue_, args);
  }
  void stage_ngrams(const StageNgramsArgs& args) override { feeder_.stage(args); }
  void take_ngrams(const TakeNgramsArgs& args) override { feeder_.take(args); }
  void adopt_step(const AdoptStepArgs& args) override { cuda::adopt_step(queue_, args); }
  void copy_stack(const CopyStackArgs& args) override { cuda::copy_stack(queue_, args); }
  void sum_stack(const SumStackArgs& args) override { cuda::sum_stack(queue_, args); }
  void merge_stack(const MergeStackArgs& args) override { cuda::merge_stack(queue_, args); }
  void list_best(const ListBestArgs& args) override { cuda::list_best(queue_, args); }
  void spread_best(const SpreadBestArgs& args) override { cuda::spread_best(queue_, args); }
  void merge_choices(const MergeChoicesArgs& args) override { cuda::merge_choices(queue_, args); }
  void partial_attention(const PartialAttentionArgs& args) override {
    cuda::partial_attention(queue_, args);
  }
  void digest(const DigestArgs& args) override { cuda::digest(queue_, args); }
  void norm_linear(const NormLinearArgs& args) override { cuda::norm_linear(queue_, args); }
  void mlp(const MlpArgs& args) override { cuda::mlp(queue_, args); }
  void moe(const MoeArgs& args) override { cuda::moe(queue_, args); }

 private:
  Queue queue_;
  CudaDevice device_{queue_};
  MatrixLoader loader_{queue_, device_};
  NgramFeeder feeder_;
};

}  // namespace

std::optional<std::string> unavailable_reason() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    return "no NVIDIA driver is installed; install one for CUDA 13 (release 580 or later)";
  }
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    return str("the NVIDIA driver is for CUDA {}.{}; install release 580 or later", driver / 1000,
               driver % 1000 / 10);
  }
  if (status != cudaSuccess || count == 0) {
    return str("no GPU is visible ({}); check nvidia-smi and CUDA_VISIBLE_DEVICES",
               cudaGetErrorString(status));
  }
  int major = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
  if (major < kOldestMajor) {
    return str("the GPU has compute capability {}.x; use one with {}.0 or more", major,
               kOldestMajor);
  }
  return std::nullopt;
}

std::unique_ptr<Backend> make_backend(const Options& options) {
  if (const auto reason = unavailable_reason()) {
    throw ConfigError(str("Cannot use CUDA: {}, or pass --device cpu.", *reason));
  }
  check(cudaSetDevice(options.device));
  if (options.shared) check(cudaSetDeviceFlags(cudaDeviceScheduleYield));
  return std::make_unique<CudaBackend>(options);
}

int visible_devices() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

std::unique_ptr<Transport> join_group(Backend& backend, const std::string& name, int size,
                                      int rank) {
  return join_nccl(dynamic_cast<CudaBackend&>(backend).queue(), backend.device(), name, size, rank);
}

}  // namespace plait::cuda
