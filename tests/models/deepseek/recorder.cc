#include "models/deepseek/recorder.h"

#include <algorithm>
#include <array>

#include "base/format.h"

namespace plait::test {

std::string Recorder::name_of(const char* value) const {
  return str("layers.{}.{}", (entered_ - 1) / 2, value);
}

void Recorder::add(const std::string& name, const Table& rows) {
  seen[name].insert(seen[name].end(), rows.begin(), rows.end());
}

void Recorder::begin_step(const BeginStepArgs& args) {
  entered_ = 0;
  inner_.begin_step(args);
}

void Recorder::stage_ngrams(const StageNgramsArgs& args) {
  inner_.stage_ngrams(args);
  const NgramLookup& lookup = *args.lookup;
  for (const RowInfo& row : std::span(args.batch->rows, args.batch->shape.rows)) {
    std::array<int32_t, kMostNgramTokens> tokens{};
    last_tokens(&args.batch->slots.token(row.slot, 0), row.position, lookup.order, tokens.data());
    Row& chosen = seen["engram_rows"].emplace_back();
    for (int table = 0; table < std::ssize(lookup.tables); ++table) {
      for (int column = 0; column < lookup.columns(); ++column) {
        chosen.push_back(static_cast<double>(lookup.row_of(table, column, tokens.data())));
      }
    }
  }
}

void Recorder::mix_streams(const MixStreamsArgs& args) {
  const bool ends_sublayer = entered_ > 0 && !args.y.empty();
  const bool ends_layer = ends_sublayer && entered_ % 2 == 0;
  if (ends_sublayer) add(name_of(ends_layer ? "ffn_out" : "attn_out"), table_of(args.y));
  if (ends_layer) add(name_of("pre"), table_of(args.mix.col_range(0, kStreams)));
  inner_.mix_streams(args);
  if (ends_layer) add(name_of("stream"), table_of(args.streams));
  if (args.next_mix.empty()) return;

  const std::string input = name_of(++entered_ % 2 == 1 ? "attn_in" : "ffn_in");
  add(input, table_of(args.out));
  for (int row = 0; fed.contains(input) && row < args.out.rows; ++row) {
    const std::span rounded(args.rounded.row<float>(row), args.rounded.cols);
    std::ranges::copy(fed[input][row], args.out.row<float>(row));
    std::ranges::copy(fed[input][row], rounded.begin());
    round_groups(Rounding::kF8, rounded);
  }
}

void Recorder::gate_streams(const GateStreamsArgs& args) {
  inner_.gate_streams(args);
  add(str("layers.{}.engram_out", entered_ / 2), table_of(args.streams));
}

// The hosts' pages hold whole entries.
void Recorder::store_entries(const StoreEntriesArgs& args) {
  inner_.store_entries(args);
  const PagedEntries& entries = args.entries;
  std::vector<float> values(entries.format.width);
  for (const RowInfo& row : std::span(args.batch->rows, args.batch->shape.rows)) {
    if (!entries.completed_by(row)) continue;
    entries.format.decode(entries.entry(args.batch->slots, row.slot, entries.visible(row) - 1),
                          values.data());
    seen[name_of(entries.format.width == kLatentWidth ? "records" : "index_keys")].emplace_back(
        values.begin(), values.end());
  }
}

void Recorder::choose_entries(const ChooseEntriesArgs& args) {
  inner_.choose_entries(args);
  add(args.by_blocks > 0 ? "candidate_blocks" : name_of("topk"), table_of(args.out));
}

void Recorder::mx_experts(const MxExpertsArgs& args) {
  inner_.mx_experts(args);
  Table ids = table_of(args.ids);
  for (Row& row : ids) std::ranges::sort(row);
  add(name_of("experts"), ids);
}

}  // namespace plait::test
