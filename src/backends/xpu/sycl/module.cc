// The module's entry: which devices there are, and the back end on one of them.
#include "backends/xpu/module.h"

#include <algorithm>
#include <utility>

#include "backends/xpu/sycl/device.h"
#include "backends/xpu/sycl/kernels.h"

namespace plait::xpu {
namespace {

[[noreturn]] void refuse_deepseek() {
  throw ConfigError("DeepSeek-V4.1 does not run on --device xpu. Use --device cpu or cuda.");
}

[[noreturn]] void refuse_context_parallelism() {
  throw ConfigError("--decode-context-parallel-size does not run on --device xpu. Drop the flag.");
}

class SyclBackend final : public CardBackend {
 public:
  SyclBackend(const sycl::device& device, const Card& card) : queue_(device, card) {}
  // The scratch must go before the device that frees it.
  ~SyclBackend() override { queue_.scratch().start_measuring(); }
  SyclBackend(const SyclBackend&) = delete;
  SyclBackend& operator=(const SyclBackend&) = delete;

  void interject(std::function<void()> work) override { queue_.interject(std::move(work)); }

  std::string_view name() const override { return "xpu"; }
  Device& device() override { return device_; }
  Scratch& scratch() override { return queue_.scratch(); }

  bool multiplies(const MatrixShape& shape) const override {
    return bits_of(shape.format) >= 8 && !shape.microscaled;
  }
  Matrix load_matrix(const MatrixSource& source) override {
    PLAIT_CHECK(multiplies(source.shape));
    return xpu::load_matrix(queue_, device_, source);
  }
  std::string describe_kernel(const MatrixShape& shape) const override {
    const bool integers = shape.format == WeightFormat::kInt8Row && shape.quantizes_input();
    const bool expanded = bits_of(shape.format) == 8 && !integers;
    const bool engines = queue_.card().matrix_engines;
    return str("{} in {}{}{}", engines ? "matrix engines" : "vector units",
               integers  ? "INT8"
               : engines ? "BF16"
                         : "FP32",
               expanded ? ", expanded in registers" : "",
               queue_.card().graphs ? "" : ", without graphs");
  }
  double measure_read_bytes_per_second() override {
    return device_.measure_read_bytes_per_second();
  }

  void begin_step(const BeginStepArgs& args) override { xpu::begin_step(queue_, args); }
  void adopt_step(const AdoptStepArgs& args) override { xpu::adopt_step(queue_, args); }
  void embed(const EmbedArgs& args) override { xpu::embed(queue_, args); }
  void gather_rows(const GatherRowsArgs& args) override { xpu::gather_rows(queue_, args); }
  void rms_norm(const RmsNormArgs& args) override { xpu::rms_norm(queue_, args); }
  void linear(const LinearArgs& args) override { xpu::linear(queue_, args); }
  void norm_linear(const NormLinearArgs& args) override { xpu::norm_linear(queue_, args); }
  void attention(const AttentionArgs& args) override { xpu::attention(queue_, args); }
  void gated_delta(const GatedDeltaArgs& args) override { xpu::gated_delta(queue_, args); }
  void route(const RouteArgs& args) override { xpu::route(queue_, args); }
  void experts(const ExpertsArgs& args) override { xpu::experts(queue_, args); }
  void moe(const MoeArgs& args) override { xpu::moe(queue_, args); }
  void steer(const SteerArgs& args) override { xpu::steer(queue_, args); }
  void sample(const SampleArgs& args) override { xpu::sample(queue_, args); }
  void filter(const FilterArgs& args) override { xpu::filter(queue_, args); }
  void score(const ScoreArgs& args) override { xpu::score(queue_, args); }
  void begin_drafts(const BeginDraftsArgs& args) override { xpu::begin_drafts(queue_, args); }
  void take_drafts(const TakeDraftsArgs& args) override { xpu::take_drafts(queue_, args); }
  void accept(const AcceptArgs& args) override { xpu::accept(queue_, args); }
  void look_up(const LookUpArgs& args) override { xpu::look_up(queue_, args); }
  void shift_rows(const ShiftRowsArgs& args) override { xpu::shift_rows(queue_, args); }
  void block_conv(const BlockConvArgs& args) override { xpu::block_conv(queue_, args); }
  void spread_logits(const SpreadLogitsArgs& args) override { xpu::spread_logits(queue_, args); }
  void select_drafts(const SelectDraftsArgs& args) override { xpu::select_drafts(queue_, args); }
  void add_logits(const AddLogitsArgs& args) override { xpu::add_logits(queue_, args); }
  void digest(const DigestArgs& args) override { xpu::digest(queue_, args); }
  void copy_stack(const CopyStackArgs& args) override { xpu::copy_stack(queue_, args); }
  void sum_stack(const SumStackArgs& args) override { xpu::sum_stack(queue_, args); }
  void list_best(const ListBestArgs& args) override { xpu::list_best(queue_, args); }
  void spread_best(const SpreadBestArgs& args) override { xpu::spread_best(queue_, args); }

  // Start-up refuses both before it loads any weights. A dry run would find them otherwise.
  void partial_attention(const PartialAttentionArgs&) override { refuse_context_parallelism(); }
  void merge_stack(const MergeStackArgs&) override { refuse_context_parallelism(); }
  void narrow_step(const NarrowStepArgs&) override { refuse_deepseek(); }
  void mx_norm(const MxNormArgs&) override { refuse_deepseek(); }
  void mx_linear(const MxLinearArgs&) override { refuse_deepseek(); }
  void mx_experts(const MxExpertsArgs&) override { refuse_deepseek(); }
  void mix_streams(const MixStreamsArgs&) override { refuse_deepseek(); }
  void gate_streams(const GateStreamsArgs&) override { refuse_deepseek(); }
  void pool_groups(const PoolGroupsArgs&) override { refuse_deepseek(); }
  void store_entries(const StoreEntriesArgs&) override { refuse_deepseek(); }
  void turn_queries(const TurnQueriesArgs&) override { refuse_deepseek(); }
  void score_entries(const ScoreEntriesArgs&) override { refuse_deepseek(); }
  void choose_entries(const ChooseEntriesArgs&) override { refuse_deepseek(); }
  void merge_choices(const MergeChoicesArgs&) override { refuse_deepseek(); }
  void sparse_attention(const SparseAttentionArgs&) override { refuse_deepseek(); }
  void stage_ngrams(const StageNgramsArgs&) override { refuse_deepseek(); }
  void take_ngrams(const TakeNgramsArgs&) override { refuse_deepseek(); }

 private:
  Queue queue_;
  SyclDevice device_{queue_};
};

std::vector<size_t> widths_of(const sycl::device& device) {
  return device.get_info<sycl::info::device::sub_group_sizes>();
}

std::vector<sycl::device> usable(sycl::info::device_type type) {
  std::vector<sycl::device> devices = sycl::device::get_devices(type);
  std::erase_if(devices, [](const sycl::device& device) {
    const std::string vendor = device.get_platform().get_info<sycl::info::platform::vendor>();
    return !vendor.starts_with("Intel") || !device.has(sycl::aspect::usm_device_allocations) ||
           std::ranges::count(widths_of(device), kLanes) == 0;
  });
  // A GPU is listed once for each driver that reaches it.
  const auto on_level_zero = [](const sycl::device& device) {
    return device.get_backend() == sycl::backend::ext_oneapi_level_zero;
  };
  if (std::ranges::any_of(devices, on_level_zero))
    std::erase_if(devices, std::not_fn(on_level_zero));
  // Only the largest, so that an integrated GPU never takes the place of a card.
  const auto size_of = [](const sycl::device& device) {
    return device.get_info<sycl::info::device::max_compute_units>();
  };
  uint32_t largest = 0;
  for (const sycl::device& device : devices) largest = std::max(largest, size_of(device));
  std::erase_if(devices, [&](const sycl::device& device) { return size_of(device) < largest; });
  return devices;
}

std::vector<sycl::device> find_devices(bool or_cpu) {
  const std::vector<sycl::device> gpus = usable(sycl::info::device_type::gpu);
  return gpus.empty() && or_cpu ? usable(sycl::info::device_type::cpu) : gpus;
}

Card card_of(const sycl::device& device) {
  const std::string name = device.get_info<sycl::info::device::name>();
  // Matrix engines are as wide as the narrowest sub-group, which before Xe2 has 8 lanes.
  return {.name = name.substr(0, name.find_last_not_of(' ') + 1),
          .is_gpu = device.is_gpu(),
          .matrix_engines = device.is_gpu() && std::ranges::min(widths_of(device)) == kLanes,
          .graphs = device.has(sycl::aspect::ext_oneapi_limited_graph)};
}

class SyclModule final : public Module {
 public:
  std::vector<Card> cards(bool or_cpu) const override {
    return checked([&] {
      std::vector<Card> cards;
      std::ranges::transform(find_devices(or_cpu), std::back_inserter(cards), card_of);
      return cards;
    });
  }

  std::unique_ptr<CardBackend> open(int index, const Card& use) const override {
    return std::make_unique<SyclBackend>(checked([] { return find_devices(true); }).at(index), use);
  }
};

}  // namespace
}  // namespace plait::xpu

const plait::xpu::Module* plait_xpu_module() {
  static const plait::xpu::SyclModule kModule;
  return &kModule;
}
