#include "models/deepseek/attention.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace plait::deepseek {
namespace {

// Where ranks attend for each other's heads, a sink counts only on the one that owns its head.
const float* load_sinks(const Parts& parts, const std::string& module, Range heads, Group context) {
  const std::vector<float> own =
      heads.of(parts.builder.source().values(module + ".attn_sink", {parts.config.heads}, {-1, 1}));
  std::vector<float> sinks(context.size * own.size(), -INFINITY);
  std::ranges::copy(own, &sinks[context.rank * own.size()]);
  return parts.builder.floats(sinks);
}

}  // namespace

Attention::Attention(const Parts& parts, const std::string& module, const DeepSeekLayer& layer,
                     const Records& records, const float* frequencies)
    : tensor_(parts.shard().tensor),
      context_(layer.ratio > 0 ? parts.shard().context : Group()),
      rounds_(parts.config.precision.rounds_inputs),
      frequencies_(frequencies),
      query_norm_(parts.builder.norm(module + ".q_norm", parts.config.query_rank)),
      latent_norm_(parts.builder.norm(module + ".kv_norm", kLatentWidth)),
      ring_{parts.config.window, parts.drafts, parts.cache_format(kLatentWidth, Rounding::kF8)},
      ring_state_(parts.builder.declare(ring_.state())) {
  const DeepSeekConfig& config = parts.config;
  if (layer.ratio > 0) records_ = records;
  if (layer.indexes) indexer_.emplace(parts, module, layer, records, frequencies);

  const Range groups = parts.shard().equal(config.groups, "groups of attention heads");
  const Range heads = groups.times(config.heads / config.groups);
  const Range own_ranks = groups.times(config.group_rank);
  sinks_ = load_sinks(parts, module, heads, context_);
  const int width = config.heads * kLatentWidth;
  const int ranks = config.groups * config.group_rank;
  const std::array<Module, 2> first{
      {{module + ".wq_a", config.query_rank}, {module + ".wkv", kLatentWidth}}};
  const std::array<Module, 2> second{
      {{module + ".wq_b", width, heads.times(kLatentWidth)},
       {module + ".indexer.wq_b", config.index_heads * kIndexWidth}}};
  query_and_latent_ = parts.microscaled(first, parts.hidden());
  queries_ = parts.microscaled(std::span(second).first(layer.indexes ? 2 : 1), config.query_rank);
  by_group_ = parts.microscaled({module + ".wo_a", ranks, own_ranks}, width / config.groups,
                                {.count = groups.count});
  output_ = parts.microscaled({module + ".wo_b", parts.hidden(), {}, own_ranks}, ranks,
                              {.adds_to_residual = true});
}

SparseAttentionArgs Attention::window_args(const Pass& pass, Tensor kv) const {
  SparseAttentionArgs args{&pass.batch, kv, latent_norm_, frequencies_, ring_};
  args.ring.place = pass.state.fixed(ring_state_);
  return args;
}

void Attention::forward(const Pass& pass, const Input& x, const Choices& choices, bool whole_block,
                        Tensor out) const {
  Backend& backend = pass.backend;
  auto scope = backend.scratch().scope();
  const auto take = [&](int cols) { return scope.take(out.rows, cols, out.dtype); };
  const int rank = queries_.shape.cols;
  const int width = by_group_.shape.count * by_group_.shape.cols;
  const Tensor low = take(rank + kLatentWidth);
  const Tensor normed = take(rank);
  const Tensor q = take(queries_.shape.rows);

  backend.begin_phase(kAttention);
  backend.mx_linear({x.rounded, &query_and_latent_, low});
  backend.mx_norm({low.col_range(0, rank), query_norm_, normed, rounds_});
  backend.mx_linear({normed, &queries_, q});
  if (indexer_) indexer_->forward(pass, x.exact, q.col_range(width, q.cols - width), choices);

  SparseAttentionArgs args = window_args(pass, low.col_range(rank, kLatentWidth));
  args.whole_block = whole_block;
  args.q = q.col_range(0, width);
  args.sinks = sinks_;
  if (records_) {
    args.records = records_->placed_latents(pass);
    args.selection = choices.selection;
  }
  args.out = take(width);
  args.rounds = rounds_;
  const Tensor grouped = take(output_.shape.cols);
  backend.begin_phase(kAttention);
  attend(backend, args);
  backend.mx_linear({args.out, &by_group_, grouped, rounds_});
  const Tensor part = tensor_.size > 1 ? take(out.cols) : out;
  backend.mx_linear({grouped, &output_, part});
  if (tensor_.size > 1) backend.all_reduce({tensor_, part, out});
}

void Attention::attend(Backend& backend, SparseAttentionArgs args) const {
  if (context_.size == 1) return backend.sparse_attention(args);
  auto scope = backend.scratch().scope();
  const Tensor q = args.q;
  const Tensor out = args.out;
  args.q = scope.take(q.rows, context_.size * q.cols, q.dtype);
  args.out = scope.take(q.rows, args.q.cols, q.dtype);
  args.log_masses = scope.take(q.rows, args.q.cols / kLatentWidth, DType::kF32);
  args.rounds = false;
  backend.all_gather({context_, q, args.q});
  backend.sparse_attention(args);
  backend.combine({context_, args.out, args.log_masses, {}, rounds_, out});
}

}  // namespace plait::deepseek
