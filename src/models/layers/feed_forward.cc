// x += down · (SiLU(gate · h) ⊙ up · h) for h = norm(x): once, or summed over a row's experts.
#include <numeric>
#include <optional>

#include "base/format.h"
#include "models/layers/layer.h"

namespace plait {
namespace {

// The rows of one gated network.
struct NetworkRows {
  WeightRows gate;
  WeightRows up;
  WeightRows down;

  static NetworkRows find(ModelBuilder& builder, const std::string& module, int width) {
    return {builder.reader(module + ".gate_proj", width),
            builder.reader(module + ".up_proj", width),
            builder.writer(module + ".down_proj", width)};
  }

  int width() const { return down.shape.cols; }
  // Where its width may be cut.
  int granule() const { return std::lcm(gate.shape.scale_rows(), down.col_granule()); }
};

Networks load_networks(ModelBuilder& builder, std::span<const NetworkRows> all, Range own,
                       double share_read = 1) {
  std::vector<WeightRows> gate_up;
  std::vector<WeightRows> down;
  for (const NetworkRows& rows : all) {
    gate_up.push_back(rows.gate.slice(own.first, own.count));
    gate_up.push_back(rows.up.slice(own.first, own.count));
    down.push_back(rows.down.columns(own.first, own.count));
  }
  const auto count = static_cast<int>(all.size());
  return {
      builder.matrix(gate_up, {.gated = true, .count = count, .share_read = share_read}),
      builder.matrix(down, {.adds_to_residual = true, .count = count, .share_read = share_read})};
}

// A layer's experts are stored either as two stacks or one by one.
std::vector<NetworkRows> find_experts(ModelBuilder& builder, const std::string& module) {
  const ModelConfig& config = builder.config();
  const int count = config.routing.experts;
  const int width = config.expert_width;
  std::vector<NetworkRows> all(count);
  if (const std::string stacked = module + ".gate_up_proj"; builder.source().has(stacked)) {
    const auto both = builder.stack(stacked, count, 2 * width, config.hidden);
    const auto down = builder.stack(module + ".down_proj", count, config.hidden, width);
    for (int e = 0; e < count; ++e)
      all[e] = {both[e].slice(0, width), both[e].slice(width, width), down[e]};
  } else {
    for (int e = 0; e < count; ++e)
      all[e] = NetworkRows::find(builder, str("{}.{}", module, e), width);
  }
  return all;
}

Matrix load_router(ModelBuilder& builder, const std::string& module) {
  const Routing& routing = builder.config().routing;
  std::vector rows{builder.reader(module + ".gate", routing.experts, Precision::kFull)};
  if (routing.shared) {
    rows.push_back(builder.reader(module + ".shared_expert_gate", 1, Precision::kFull));
  }
  return builder.matrix(rows);
}

class MlpLayer : public Layer {
 public:
  MlpLayer(ModelBuilder& builder, const std::string& module, Norm norm)
      : group_(builder.shard().tensor),
        norm_(norm),
        network_(load_network(builder, module, builder.config().mlp_width)) {}

  void forward(const Pass& pass, Tensor x) const override {
    Backend& backend = pass.backend;
    if (group_.size == 1) return backend.mlp({x, norm_, &network_.gate_up, &network_.down});
    auto scope = backend.scratch().scope();
    const Projection inner{.weight = &network_.gate_up,
                           .out = scope.take(x.rows, network_.down.shape.cols)};
    const Tensor part = scope.take(x.rows, x.cols);
    backend.norm_linear({x, norm_, {&inner, 1}});
    backend.linear({.x = inner.out, .projection = {.weight = &network_.down, .out = part}});
    backend.all_reduce({group_, part, x, true});
  }

 private:
  Group group_;
  Norm norm_;
  Networks network_;
};

class MoeLayer : public Layer {
 public:
  MoeLayer(ModelBuilder& builder, const std::string& module, Norm norm)
      : group_(builder.shard().tensor),
        norm_(norm),
        routing_(builder.config().routing),
        router_(load_router(builder, module)) {
    const std::vector<NetworkRows> all = find_experts(builder, module + ".experts");
    const auto [experts, width] =
        builder.shard().experts(routing_.experts, all[0].width(), all[0].granule());
    routed_ = load_networks(builder, std::span(all).subspan(experts.first, experts.count), width,
                            static_cast<double>(routing_.top_k) / routing_.experts);
    routed_.first = experts.first;
    if (routing_.shared) load_shared(builder, module, experts.count == routing_.experts);
  }

  void forward(const Pass& pass, Tensor x) const override {
    auto scope = pass.backend.scratch().scope();
    const Tensor part = group_.size > 1 ? scope.take(x.rows, x.cols) : Tensor();
    pass.backend.moe({.x = x,
                      .norm = norm_,
                      .router = &router_,
                      .routing = routing_,
                      .routed = routed_.bank(),
                      .shared = routing_.shared ? shared_.bank() : ExpertBank{},
                      .ids = scope.take(x.rows, routing_.top_k, DType::kI32),
                      .part = part});
    if (group_.size > 1) pass.backend.all_reduce({group_, part, x, true});
  }

 private:
  // It is split like the routed ones if it can be, so that they still run together.
  void load_shared(ModelBuilder& builder, const std::string& module, bool splits) {
    const NetworkRows rows =
        NetworkRows::find(builder, module + ".shared_expert", builder.config().shared_expert_width);
    const std::optional<Range> own =
        splits ? builder.shard().cut(rows.width(), rows.granule()) : std::nullopt;
    shared_ = load_networks(builder, {&rows, 1}, own.value_or(Range{0, rows.width()}));
    if (!own) routing_.shared_share = 1.0F / static_cast<float>(group_.size);
  }

  Group group_;
  Norm norm_;
  Routing routing_;
  Matrix router_;
  Networks routed_;
  Networks shared_;
};

}  // namespace

Networks load_network(ModelBuilder& builder, const std::string& module, int width) {
  const NetworkRows rows = NetworkRows::find(builder, module, width);
  if (const std::optional<Range> own = builder.shard().cut(width, rows.granule()))
    return load_networks(builder, {&rows, 1}, *own);
  throw ConfigError(str("Its MLPs of {}, in blocks of {}, do not split among {} ranks.", width,
                        rows.granule(), builder.shard().tensor.size));
}

std::unique_ptr<Layer> make_mlp(ModelBuilder& builder, const std::string& module, Norm norm) {
  return std::make_unique<MlpLayer>(builder, module, norm);
}

std::unique_ptr<Layer> make_moe(ModelBuilder& builder, const std::string& module, Norm norm) {
  return std::make_unique<MoeLayer>(builder, module, norm);
}

}  // namespace plait
