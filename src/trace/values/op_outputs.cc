#include "trace/values/op_outputs.h"

namespace plait::trace {
namespace {

OpOutput result(const Tensor& out, bool accumulated = false) {
  return rows_of(accumulated ? kResidual : "out", out);
}

OpOutput masked(const Tensor& out) { return {"out", {.x = out}, 0, true}; }

OpOutput pages_of(const Batch& batch, PagedState place, const StateDecl& decl, DType dtype) {
  const auto cols = static_cast<int>(decl.unit_bytes * kPageTokens / decl.ratio / size_of(dtype));
  return {kPages, {DigestArgs::kPages, {nullptr, dtype, batch.shape.rows, cols}, batch, place}};
}

OpOutputs attention(const AttentionArgs& args, const Deal& deal) {
  return {pages_of(*args.batch, args.cache, args.shape.cache(deal), args.shape.cache_dtype),
          result(args.q.empty() ? Tensor() : args.out)};
}

OpOutput choices(const Eligible& eligible, int by_blocks, const Tensor& out) {
  return {by_blocks > 0 ? kBlocks : kEntries, {.x = out}, eligible.first_row};
}

}  // namespace

OpOutputs outputs_of(const EmbedArgs& args) { return {result(args.out)}; }
OpOutputs outputs_of(const GatherRowsArgs& args) { return {result(args.out)}; }
OpOutputs outputs_of(const RmsNormArgs& args) { return {result(args.out)}; }
OpOutputs outputs_of(const ShiftRowsArgs& args) { return {result(args.out)}; }
OpOutputs outputs_of(const BlockConvArgs& args) { return {result(args.out)}; }
OpOutputs outputs_of(const AddLogitsArgs& args) { return {result(args.out)}; }
OpOutputs outputs_of(const MxNormArgs& args) { return {result(args.out)}; }
OpOutputs outputs_of(const MxLinearArgs& args) { return {result(args.out)}; }
OpOutputs outputs_of(const PoolGroupsArgs& args) { return {result(args.out)}; }
OpOutputs outputs_of(const TakeNgramsArgs& args) { return {result(args.out)}; }
OpOutputs outputs_of(const CombineArgs& args) { return {result(args.out)}; }
OpOutputs outputs_of(const SteerArgs& args) { return {masked(args.out)}; }
OpOutputs outputs_of(const SpreadLogitsArgs& args) { return {masked(args.out)}; }
OpOutputs outputs_of(const MlpArgs& args) { return {result(args.x, true)}; }
OpOutputs outputs_of(const AllReduceArgs& args) { return {result(args.out, args.accumulate)}; }
OpOutputs outputs_of(const GateStreamsArgs& args) { return {result(args.streams)}; }
OpOutputs outputs_of(const TurnQueriesArgs& args) { return {result(args.q)}; }
OpOutputs outputs_of(const AttentionArgs& args) { return attention(args, {}); }
OpOutputs outputs_of(const PartialAttentionArgs& args) { return attention(args.whole, args.deal); }

OpOutputs outputs_of(const LinearArgs& args) {
  return {result(args.projection.out, args.accumulate)};
}

OpOutputs outputs_of(const NormLinearArgs& args) {
  OpOutputs outputs;
  for (const Projection& projection : args.projections) outputs.push_back(result(projection.out));
  return outputs;
}

OpOutputs outputs_of(const GatedDeltaArgs& args) {
  const GatedDeltaShape& shape = args.shape;
  return {
      result(args.out),
      {kState,
       {.kind = DigestArgs::kUnits,
        .x = {nullptr, shape.state_dtype, args.batch->shape.seqs, shape.key_dim * shape.value_dim},
        .batch = *args.batch,
        .state = args.matrices,
        .units = shape.value_heads}}};
}

OpOutputs outputs_of(const MoeArgs& args) {
  return {rows_of(kExperts, args.ids),
          args.part.empty() ? result(args.x, true) : result(args.part)};
}

OpOutputs outputs_of(const MxExpertsArgs& args) {
  return {rows_of(kExperts, args.ids), result(args.out)};
}

// Where a pass is cut or narrowed, it adds calls that do a part of the next one's work.
OpOutputs outputs_of(const MixStreamsArgs& args) {
  if (args.next_mix.empty()) return {rows_of("last", args.norm.weight ? Tensor() : args.out)};
  return {result(args.streams, true), result(args.out), rows_of("mix", args.next_mix)};
}

OpOutputs outputs_of(const StoreEntriesArgs& args) {
  const EntryFormat& format = args.entries.format;
  return {pages_of(*args.batch, args.entries.place, args.entries.state(),
                   format.packed() ? DType::kU8 : format.dtype)};
}

OpOutputs outputs_of(const ChooseEntriesArgs& args) {
  if (!args.merits.empty()) return {{"own", {.x = args.out}, args.eligible.first_row}};
  return {choices(args.eligible, args.by_blocks, args.out)};
}

OpOutputs outputs_of(const MergeChoicesArgs& args) {
  return {choices(args.eligible, args.by_blocks, args.out)};
}

OpOutputs outputs_of(const SparseAttentionArgs& args) {
  return {result(args.q.empty() ? Tensor() : args.out)};
}

// Lists of tokens and of entries are traced once they are merged.
OpOutputs outputs_of(const AllGatherArgs& args) {
  return {result(args.out.dtype == DType::kI32 ? Tensor() : args.out)};
}

}  // namespace plait::trace
