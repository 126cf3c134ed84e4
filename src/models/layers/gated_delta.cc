// x += out_proj · gated_delta(in_proj · norm(x))
#include <algorithm>
#include <iterator>

#include "models/layers/layer.h"
#include "models/layers/projections.h"

namespace plait {
namespace {

// qkv, z, b and a.
using Sources = std::array<ProjectionSource, 4>;

// A rank's heads.
struct Share {
  GatedDeltaShape whole;
  Range key_heads;
  Range value_heads;

  explicit Share(const ModelBuilder& builder)
      : whole(builder.config().gated_delta),
        key_heads(builder.shard().equal(whole.key_heads, "key heads of Gated DeltaNet")),
        value_heads(key_heads.times(whole.value_heads / whole.key_heads)) {}

  GatedDeltaShape shape() const {
    GatedDeltaShape own = whole;
    own.key_heads = key_heads.count;
    own.value_heads = value_heads.count;
    return own;
  }
  Range values() const { return value_heads.times(whole.value_dim); }

  // Those of q, k and v.
  std::vector<Range> channels() const {
    if (key_heads.count == whole.key_heads) return {{0, whole.channels()}};
    const int keys = whole.key_heads * whole.key_dim;
    const Range q = key_heads.times(whole.key_dim);
    return {q, {keys + q.first, q.count}, {2 * keys + values().first, values().count}};
  }
};

// b and a have only a row for each head, so quantising them at load would save nothing.
Sources separate_sources(ModelBuilder& builder, const std::string& module, const Share& share) {
  const GatedDeltaShape& shape = share.whole;
  const auto source = [&](const char* name, int rows, Precision precision,
                          const std::vector<Range>& ranges) {
    const WeightRows all = builder.reader(module + name, rows, precision);
    ProjectionSource own;
    for (const auto [first, count] : ranges) own.parts.push_back(all.slice(first, count));
    return own;
  };
  return {
      source(".in_proj_qkv", shape.channels(), Precision::kAny, share.channels()),
      source(".in_proj_z", shape.value_heads * shape.value_dim, Precision::kAny, {share.values()}),
      source(".in_proj_b", shape.value_heads, Precision::kAsStored, {share.value_heads}),
      source(".in_proj_a", shape.value_heads, Precision::kAsStored, {share.value_heads})};
}

// Qwen3-Next stores q, k, v, z for one key head after another, and b, a likewise.
Sources interleaved_sources(ModelBuilder& builder, const std::string& module, const Share& share) {
  const GatedDeltaShape& shape = share.whole;
  const int ratio = shape.value_heads / shape.key_heads;
  const int keys = shape.key_dim;
  const int values = ratio * shape.value_dim;
  const WeightRows qkvz =
      builder.reader(module + ".in_proj_qkvz", shape.key_heads * 2 * (keys + values));
  const WeightRows ba =
      builder.reader(module + ".in_proj_ba", 2 * shape.value_heads, Precision::kAsStored);

  const auto gather = [&](const WeightRows& from, int first, int count, ProjectionSource& to) {
    const int group_rows = from.shape.rows / shape.key_heads;
    for (int head = share.key_heads.first; head < share.key_heads.end(); ++head) {
      to.parts.push_back(from.slice(head * group_rows + first, count));
    }
  };
  Sources sources;
  auto& [qkv, z, b, a] = sources;
  gather(qkvz, 0, keys, qkv);
  gather(qkvz, keys, keys, qkv);
  gather(qkvz, 2 * keys, values, qkv);
  gather(qkvz, 2 * keys + values, values, z);
  gather(ba, 0, ratio, b);
  gather(ba, ratio, ratio, a);
  return sources;
}

const float* load_convolution(ModelBuilder& builder, const std::string& tensor,
                              const Share& share) {
  const std::vector<float> all =
      builder.source().values(tensor, {share.whole.channels(), 1, kConvTaps}, {-0.9F, 0.9F});
  std::vector<float> own;
  for (const Range& channels : share.channels())
    std::ranges::copy(channels.times(kConvTaps).of(all), std::back_inserter(own));
  return builder.floats(own);
}

const float* load_by_head(ModelBuilder& builder, const std::string& tensor, const Share& share,
                          DummyRange range) {
  return builder.floats(
      share.value_heads.of(builder.source().values(tensor, {share.whole.value_heads}, range)));
}

class GatedDeltaLayer : public Layer {
 public:
  // The dummy ranges give heads whose memories last from a token to a few thousand.
  GatedDeltaLayer(ModelBuilder& builder, const std::string& module, Norm norm, const Share& share)
      : shape_(share.shape()),
        input_(builder, norm,
               (builder.config().family.interleaved ? interleaved_sources : separate_sources)(
                   builder, module, share)),
        output_(builder, module + ".out_proj", share.whole.value_heads * shape_.value_dim,
                share.values(), false),
        conv_weight_(load_convolution(builder, module + ".conv1d.weight", share)),
        a_log_(load_by_head(builder, module + ".A_log", share, {-3, 1})),
        dt_bias_(load_by_head(builder, module + ".dt_bias", share, {-5, -1})),
        // The one norm of these families that is not zero-centred.
        head_norm_{builder.floats(module + ".norm.weight", {shape_.value_dim}, {0.9F, 1.1F}),
                   norm.epsilon},
        conv_window_(builder.declare(shape_.conv_window())),
        matrices_(builder.declare(shape_.matrices())) {}

  void forward(const Pass& pass, Tensor x) const override {
    auto scope = pass.backend.scratch().scope();
    const auto [qkv, z, b, a] = input_.apply(pass.backend, scope, x);
    const Tensor mixed = scope.take(x.rows, output_.cols());
    pass.backend.gated_delta({.batch = &pass.batch,
                              .shape = shape_,
                              .qkv = qkv,
                              .z = z,
                              .b = b,
                              .a = a,
                              .conv_weight = conv_weight_,
                              .a_log = a_log_,
                              .dt_bias = dt_bias_,
                              .norm = head_norm_,
                              .conv_window = pass.state.fixed(conv_window_),
                              .matrices = pass.state.fixed(matrices_),
                              .out = mixed});
    output_.add(pass.backend, mixed, x);
  }

 private:
  GatedDeltaShape shape_;
  InputProjection input_;
  OutputProjection output_;
  const float* conv_weight_;
  const float* a_log_;
  const float* dt_bias_;
  Norm head_norm_;
  StateId conv_window_;
  StateId matrices_;
};

}  // namespace

std::unique_ptr<Layer> make_gated_delta(ModelBuilder& builder, const std::string& module,
                                        Norm norm) {
  return std::make_unique<GatedDeltaLayer>(builder, module, norm, Share(builder));
}

}  // namespace plait
