#include "models/layers/attention_core.h"

#include <cmath>

#include "checkpoint/cache_scales.h"

namespace plait {

AttentionCore::AttentionCore(ModelBuilder& builder, const std::string& module, Rope rope,
                             DType cache_dtype, AttentionMask mask)
    : module_(module),
      own_(builder.shard().heads(builder.config().attention)),
      context_(builder.shard().context),
      deal_(builder.shard().deal()),
      args_{.shape = builder.config().attention, .rope = rope, .mask = mask} {
  AttentionShape& shape = args_.shape;
  if (cache_dtype == DType::kF8E4M3) {
    const std::vector<float> all = read_cache_scales(builder.source(), module, shape.kv_heads);
    std::vector<float> scales = own_.kv_heads.of(all);
    for (const float scale :
         Range{shape.kv_heads + own_.kv_heads.first, own_.kv_heads.count}.of(all))
      scales.push_back(scale);
    args_.cache_scales = builder.floats(scales);
  }
  shape.heads = own_.heads.count;
  shape.kv_heads = own_.kv_heads.count;
  shape.cache_dtype = cache_dtype;
  args_.scale = 1 / std::sqrt(static_cast<float>(shape.head_dim));
  if (builder.config().family.qk_norm) {
    args_.q_norm = builder.norm(module + ".q_norm", shape.head_dim);
    args_.k_norm = builder.norm(module + ".k_norm", shape.head_dim);
  }
  cache_ = builder.declare(shape.cache(deal_));
}

std::array<ProjectionSource, 3> AttentionCore::input_sources(ModelBuilder& builder,
                                                             int inputs) const {
  const AttentionShape& whole = builder.config().attention;
  const auto source = [&](const char* name, int heads, Range own, int each) {
    return ProjectionSource::of(builder, module_ + name, heads * each, inputs, own.times(each),
                                builder.config().qkv_bias);
  };
  return {source(".q_proj", whole.heads, own_.heads, whole.head_dim * (whole.gated ? 2 : 1)),
          source(".k_proj", whole.kv_heads, own_.kv_heads, whole.head_dim),
          source(".v_proj", whole.kv_heads, own_.kv_heads, whole.head_dim)};
}

OutputProjection AttentionCore::output(ModelBuilder& builder) const {
  const AttentionShape& whole = builder.config().attention;
  return {builder, module_ + ".o_proj", whole.heads * whole.head_dim,
          own_.heads.times(whole.head_dim), builder.config().output_bias};
}

Tensor AttentionCore::attend(const Pass& pass, Scratch::Scope& scope, Tensor q, Tensor k,
                             Tensor v) const {
  const Tensor out = scope.take(q.rows, args_.shape.heads * args_.shape.head_dim);
  run(pass, q, k, v, out);
  return out;
}

void AttentionCore::run(const Pass& pass, Tensor q, Tensor k, Tensor v, Tensor out) const {
  Backend& backend = pass.backend;
  AttentionArgs args = args_;
  args.batch = &pass.batch;
  args.q = q;
  args.k = k;
  args.v = v;
  args.cache = pass.state.paged(cache_);
  args.out = out;
  if (context_.size == 1) return backend.attention(args);
  if (q.empty()) return backend.partial_attention({args, deal_});

  auto scope = backend.scratch().scope();
  args.shape.heads *= context_.size;
  args.q = scope.take(q.rows, context_.size * q.cols);
  args.out = scope.take(q.rows, context_.size * out.cols);
  const Tensor log_masses = scope.take(q.rows, args.shape.heads, DType::kF32);
  backend.all_gather({context_, q, args.q});
  backend.partial_attention({args, deal_, log_masses});
  backend.combine({context_, args.out, log_masses, args.shape.gated ? q : Tensor(), false, out});
}

}  // namespace plait
