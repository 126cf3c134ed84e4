#include "trace/op_cost.h"

#include <algorithm>

#include "base/format.h"

namespace plait {
namespace {

double bytes_of(const Tensor& tensor) {
  return static_cast<double>(tensor.rows) * tensor.cols * size_of(tensor.dtype);
}

Cost moving(const Tensor& from, const Tensor& to = {}) {
  return {.activation_bytes = bytes_of(from) + bytes_of(to)};
}

double product_flops(const Matrix& weight, int rows) {
  return 2.0 * rows * weight.shape.rows * weight.shape.cols;
}

Cost product(const Matrix& weight, int rows) {
  return {.weight_bytes = static_cast<double>(weight.shape.bytes()),
          .flops = product_flops(weight, rows)};
}

std::string label_of(const Matrix& weight) {
  return str("{} {}x{}", name_of(weight.shape.format), weight.shape.rows, weight.shape.cols);
}

Cost mixture(const Tensor& x, double top_k, const ExpertBank& routed, const ExpertBank& shared) {
  Cost cost = moving(x, x);
  cost.flops =
      top_k * (product_flops(*routed.gate_up, x.rows) + product_flops(*routed.down, x.rows));
  if (shared.gate_up != nullptr) {
    cost += product(*shared.gate_up, x.rows);
    cost += product(*shared.down, x.rows);
  }
  return cost;
}

// Calls visit(count, last) with the eligible entries of each of a slab's rows. `last` says whether
// it is its sequence's last there.
template <typename Visit>
void count_eligible(const Eligible& eligible, int rows, std::span<const SeqInfo> seqs,
                    const Visit& visit) {
  for (const SeqInfo& seq : seqs) {
    const int end = std::min(seq.first_row + seq.rows, eligible.first_row + rows);
    for (int row = std::max(seq.first_row, eligible.first_row); row < end; ++row) {
      visit(eligible.count({seq.slot, seq.start + row - seq.first_row}), row + 1 == end);
    }
  }
}

}  // namespace

Cost& Cost::operator+=(const Cost& other) {
  weight_bytes += other.weight_bytes;
  paged_bytes += other.paged_bytes;
  fixed_bytes += other.fixed_bytes;
  activation_bytes += other.activation_bytes;
  flops += other.flops;
  return *this;
}

OpCost cost_of(const EmbedArgs& args) { return {"embed", moving(args.out, args.out)}; }
OpCost cost_of(const GatherRowsArgs& args) { return {"gather_rows", moving(args.out, args.out)}; }
OpCost cost_of(const RmsNormArgs& args) { return {"rms_norm", moving(args.x, args.out)}; }
OpCost cost_of(const RouteArgs& args) { return {"route", moving(args.logits)}; }
OpCost cost_of(const SampleArgs& args) { return {"sample", moving(args.logits)}; }
OpCost cost_of(const SteerArgs& args) { return {"steer", moving(args.logits, args.out)}; }
OpCost cost_of(const FilterArgs& args) { return {"filter", moving(args.logits, args.logits)}; }
OpCost cost_of(const ScoreArgs& args) { return {"score", moving(args.logits)}; }

OpCost cost_of(const LinearArgs& args) {
  const Matrix& weight = *args.projection.weight;
  OpCost op{"linear " + label_of(weight), moving(args.x, args.projection.out)};
  op.cost += product(weight, args.x.rows);
  return op;
}

OpCost cost_of(const NormLinearArgs& args) {
  OpCost op{"norm_linear", moving(args.x)};
  const char* separator = " ";
  for (const Projection& projection : args.projections) {
    op.label += separator + label_of(*projection.weight);
    separator = " + ";
    op.cost += product(*projection.weight, args.x.rows);
    op.cost += moving(projection.out);
  }
  return op;
}

OpCost cost_of(const MlpArgs& args) {
  OpCost op{"mlp " + label_of(*args.gate_up), moving(args.x, args.x)};
  op.cost += product(*args.gate_up, args.x.rows);
  op.cost += product(*args.down, args.x.rows);
  return op;
}

OpCost cost_of(const GatedDeltaArgs& args) {
  const GatedDeltaShape& shape = args.shape;
  const double elements = 1.0 * shape.value_heads * shape.key_dim * shape.value_dim;
  const double state_bytes = elements * static_cast<double>(size_of(shape.state_dtype));
  // Three products with each matrix: Sᵀk, k·uᵀ and Sᵀq.
  const double flops_per_row = 3 * 2 * elements;
  return {"gated_delta",
          {.fixed_bytes = (1 + 1.0 / (kDeltaLogEntries + 1)) * state_bytes * args.batch->shape.seqs,
           .activation_bytes = bytes_of(args.qkv) + bytes_of(args.z) + bytes_of(args.out),
           .flops = flops_per_row * args.out.rows}};
}

OpCost cost_of(const AttentionArgs& args, std::span<const SeqInfo> seqs) {
  if (args.q.empty()) return {"attention, storing only", moving(args.k, args.v)};
  OpCost op{"attention", moving(args.q, args.out)};
  for (const SeqInfo& seq : seqs) {
    const double pairs = seq.rows * (seq.start + (seq.rows + 1) / 2.0);
    op.cost.paged_bytes +=
        static_cast<double>(args.shape.cache().unit_bytes) * (seq.start + seq.rows);
    op.cost.flops += 4 * pairs * args.shape.heads * args.shape.head_dim;
  }
  return op;
}

OpCost cost_of(const ExpertsArgs& args) {
  return {"experts " + label_of(*args.routed.gate_up),
          mixture(args.x, args.ids.cols, args.routed, args.shared)};
}

OpCost cost_of(const MoeArgs& args) {
  OpCost op{
      "moe " + label_of(*args.routed.gate_up),
      mixture(args.x, 1.0 * args.routing.top_k * args.routed.held().count / args.routing.experts,
              args.routed, args.shared)};
  op.cost += product(*args.router, args.x.rows);
  return op;
}

OpCost cost_of(const MxExpertsArgs& args) {
  return {"mx_experts " + label_of(*args.routed.gate_up),
          mixture(args.x, 1.0 * args.ids.cols * args.routed.held().count / args.logits.cols,
                  args.routed, args.shared)};
}

OpCost cost_of(const MxNormArgs& args) { return {"mx_norm", moving(args.x, args.out)}; }
OpCost cost_of(const GateStreamsArgs& args) {
  return {"gate_streams", moving(args.streams, args.kv)};
}
OpCost cost_of(const PoolGroupsArgs& args) { return {"pool_groups", moving(args.x, args.out)}; }
OpCost cost_of(const StoreEntriesArgs& args) { return {"store_entries", moving(args.x)}; }
OpCost cost_of(const TurnQueriesArgs& args) { return {"turn_queries", moving(args.q, args.q)}; }
OpCost cost_of(const StageNgramsArgs& /*args*/) { return {"stage_ngrams"}; }
OpCost cost_of(const TakeNgramsArgs& args) { return {"take_ngrams", moving(args.out)}; }

OpCost cost_of(const MxLinearArgs& args) {
  const int count = args.weight->shape.count;
  OpCost op{"mx_linear " + label_of(*args.weight) + (count > 1 ? str(" in {} groups", count) : ""),
            moving(args.x, args.out)};
  op.cost += product(*args.weight, count * args.x.rows);
  return op;
}

OpCost cost_of(const MixStreamsArgs& args) {
  OpCost op{"mix_streams", moving(args.streams, args.mean)};
  op.cost += moving(args.out, args.rounded);
  if (!args.y.empty()) op.cost += moving(args.y, args.streams);
  if (!args.next_mix.empty()) {
    const double weights = 1.0 * kMixWidth * args.streams.cols;
    op.cost += {.weight_bytes = sizeof(float) * weights, .flops = 2 * weights * args.streams.rows};
  }
  return op;
}

OpCost cost_of(const ScoreEntriesArgs& args, std::span<const SeqInfo> seqs) {
  OpCost op{args.eligible.blocks.empty() ? "score_entries" : "score_entries of candidates",
            moving(args.q)};
  count_eligible(args.eligible, args.q.rows, seqs, [&](double count, bool last) {
    if (count <= args.enough) return;
    op.cost += {.paged_bytes = last ? count * args.eligible.keys.format.bytes() : 0,
                .activation_bytes = count * sizeof(float),
                .flops = 2 * count * args.q.cols};
  });
  return op;
}

OpCost cost_of(const ChooseEntriesArgs& args, std::span<const SeqInfo> seqs) {
  OpCost op{"choose_entries", moving(args.out)};
  count_eligible(args.eligible, args.out.rows, seqs, [&](double count, bool /*last*/) {
    if (count > args.out.cols * std::max(args.by_blocks, 1))
      op.cost.activation_bytes += count * sizeof(float);
  });
  return op;
}

OpCost cost_of(const SparseAttentionArgs& args, std::span<const SeqInfo> seqs) {
  if (args.q.empty()) return {"sparse_attention, storing only", moving(args.kv)};
  OpCost op{args.selection.empty() ? "sparse_attention, window only" : "sparse_attention",
            moving(args.q, args.out)};
  for (const SeqInfo& seq : seqs) {
    double window = 0;
    double records = 0;
    for (int position = seq.start; position < seq.start + seq.rows; ++position) {
      const RowInfo row{seq.slot, position};
      const auto [first, end] = args.window_of(row, seq);
      const double share = 1.0 / args.records.deal.parts();
      window = share * (end - first);
      records = share * std::min(args.records.visible(row), args.selection.cols);
      op.cost.flops += 4 * (window + records) * args.q.cols;
    }
    op.cost += {.paged_bytes = records * args.records.format.bytes(),
                .fixed_bytes = window * args.ring.format.bytes()};
  }
  return op;
}

OpCost cost_of(const ListBestArgs& args) { return {"list_best", moving(args.logits)}; }
OpCost cost_of(const SpreadBestArgs& args) { return {"spread_best", moving(args.out)}; }
OpCost cost_of(const MergeChoicesArgs& args) { return {"merge_choices", moving(args.work)}; }

OpCost cost_of(const PartialAttentionArgs& args, std::span<const SeqInfo> seqs) {
  OpCost op = cost_of(args.whole, seqs);
  op.label = "partial_" + op.label;
  op.cost.paged_bytes /= args.deal.parts();
  op.cost.flops /= args.deal.parts();
  return op;
}

OpCost cost_of(const AllReduceArgs& args) {
  return {"all_reduce", moving(args.part), Activity::kAllReduce};
}

OpCost cost_of(const AllGatherArgs& args) {
  return {str("all_gather of {} columns", args.x.cols), moving(args.x), Activity::kGather};
}

OpCost cost_of(const CombineArgs& args) {
  return {"combine", moving(args.parts, args.log_masses), Activity::kCombine};
}

OpCost cost_of(const HandOverArgs& args) {
  return {"hand_over",
          {.activation_bytes = static_cast<double>(args.sent.size())},
          Activity::kHandOver};
}

double bytes_per_expert(const ExpertBank& bank) {
  return static_cast<double>(bank.gate_up->shape.bytes() + bank.down->shape.bytes()) /
         bank.gate_up->shape.count;
}

}  // namespace plait
