#include "backends/conformance/harness/mixer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <climits>
#include <cstring>

#include "backends/conformance/harness/suite.h"
#include "base/format.h"

namespace plait::conformance {
namespace {

// A sequence's rows in one step.
struct Piece {
  int seq;
  int start;
  int rows;
  bool generating;
  int rejected = 0;  // Further rows.
  int accepted = 0;  // Among `rows`.
  int since = 0;
};

int length(const Sequence& sequence) { return sequence.prompt + sequence.generated; }

using Gaps = std::span<const PositionRange>;

// The first position from this one on that is in no gap.
int past_gaps(Gaps gaps, int position) {
  for (const auto& [first, end] : gaps) {
    if (position >= first && position < end) position = end;
  }
  return position;
}

// The pieces of a narrowed batch.
std::vector<Piece> without_gaps(std::span<const Piece> step, Gaps gaps) {
  std::vector<Piece> runs;
  for (const Piece& piece : step) {
    if (piece.generating) {
      runs.push_back(piece);
      continue;
    }
    for (size_t i = 0; i <= gaps.size(); ++i) {
      const int since = i > 0 ? gaps[i - 1].end : 0;
      const int start = std::max(piece.start, since);
      const int end = std::min(piece.start + piece.rows, i < gaps.size() ? gaps[i].first : INT_MAX);
      if (start < end) runs.push_back({piece.seq, start, end - start, false, 0, 0, since});
    }
  }
  return runs;
}

// Pages that lie wholly in a gap take no step.
// With `from`, only the sequences whose prompts are that long run, from that position on.
std::vector<std::vector<Piece>> plan(std::span<const Sequence> sequences, const Schedule& schedule,
                                     Gaps gaps, int from) {
  std::vector<std::vector<Piece>> steps;
  std::vector<int> done;
  for (const Sequence& sequence : sequences) {
    done.push_back(sequence.prompt >= from ? from : length(sequence));
  }
  while (true) {
    std::vector<Piece> step;
    for (int seq = 0; seq < std::ssize(sequences) && std::ssize(step) < schedule.concurrency;
         ++seq) {
      const Sequence& sequence = sequences[seq];
      done[seq] = std::max(done[seq], past_gaps(gaps, done[seq]) / kPageTokens * kPageTokens);
      const int start = done[seq];
      PLAIT_CHECK(start <= length(sequence));
      if (start == length(sequence)) continue;
      const bool generating = start >= sequence.prompt;
      const int rows = generating ? std::min(schedule.replay, length(sequence) - start)
                                  : std::min(schedule.chunk, sequence.prompt - start);
      Piece& piece = step.emplace_back(seq, start, rows, generating);
      if (generating && schedule.drafts > 0) {
        const int drafts = std::min(random_below(seq, start, 2 * schedule.drafts), schedule.drafts);
        piece.accepted =
            std::min(random_below(seq + 999, start, drafts + 1), length(sequence) - start - 1);
        piece.rejected = drafts - piece.accepted;
        piece.rows = 1 + piece.accepted;
      }
      done[seq] += piece.rows;
      if (schedule.staggered && start == 0) break;
    }
    if (step.empty()) return steps;
    std::ranges::stable_partition(step, &Piece::generating);
    steps.push_back(std::move(step));
  }
}

// Which outputs are collected, and where each lies in the result.
class Selection {
 public:
  Selection(std::span<const Sequence> sequences, Gaps gaps, int judge_every)
      : sequences_(sequences) {
    constexpr int kMaxWholeTokens = 4000;
    for (int seq = 0; seq < std::ssize(sequences); ++seq) {
      const Sequence& sequence = sequences[seq];
      index_.emplace_back(length(sequence), -1);
      for (int position = 0; position < length(sequence); ++position) {
        const bool judged = position <= kPageTokens + 1 || position >= sequence.prompt - 2 ||
                            position % judge_every == 0;
        if (!judged && length(sequence) > kMaxWholeTokens && gaps.empty()) continue;
        if (past_gaps(gaps, position) > position) continue;
        if (judged) judged_.push_back(size());
        index_[seq][position] = size();
        places_.emplace_back(seq, position);
      }
    }
  }

  int size() const { return static_cast<int>(places_.size()); }
  // Negative for a row that is not collected.
  int index(int seq, int position) const { return index_[seq][position]; }
  int position(int index) const { return places_[index].second; }
  const std::vector<int>& judged() const { return judged_; }
  bool is_judged(int index) const { return std::ranges::binary_search(judged_, index); }

  std::string name(int index) const {
    const auto [seq, position] = places_[index];
    return str("s{}@{}{}", seq, position, position >= sequences_[seq].prompt ? "g" : "");
  }

 private:
  std::span<const Sequence> sequences_;
  std::vector<std::vector<int>> index_;
  std::vector<std::pair<int, int>> places_;
  std::vector<int> judged_;
};

// Inputs are windows onto one random tape on the device, so long contexts cost the host nothing.
class Tape {
 public:
  explicit Tape(Rig& rig) : device_(rig.device()) {
    static const Grid kValues = random_grid(7, DType::kBF16, 1, kPeriod + kMaxStride);
    values_ = rig.array<uint16_t>(kValues.cols());
    device_.copy(values_, kValues.row(0), kValues.row_bytes());
  }

  // Fills `x` with a sequence's inputs from position `start` on.
  void write(const Tensor& x, int seq, int start) const {
    PLAIT_CHECK(x.stride <= kMaxStride);
    for (int row = 0; row < x.rows;) {
      const int64_t offset = (random_below(3, seq, kPeriod) + (start + row) * x.stride) % kPeriod;
      const int64_t rows = std::min<int64_t>(x.rows - row, ceil_div(kPeriod - offset, x.stride));
      device_.copy(x.row<void>(row), values_ + offset, rows * x.stride * sizeof(uint16_t));
      row += static_cast<int>(rows);
    }
  }

 private:
  static constexpr int kPeriod = 2'000'003;  // A prime.
  static constexpr int kMaxStride = 36864;

  Device& device_;
  uint16_t* values_;
};

class Runner {
 public:
  Runner(Rig& rig, const Mixer& mixer, const Scenario& scenario, const Selection& selection,
         bool is_judge)
      : rig_(rig),
        mixer_(mixer),
        sequences_(scenario.sequences),
        all_gaps_(scenario.gaps),
        selection_(selection),
        call_(mixer.load(rig)),
        tape_(rig),
        paged_(std::ranges::any_of(
            mixer.own, [&](StateId id) { return mixer.decls[id].kind == StateKind::kPaged; })),
        is_judge_(is_judge) {}

  Grid run(const Schedule& schedule, bool rounds = false) {
    gaps_ = schedule.fills_gaps ? Gaps() : all_gaps_;
    rounds_ = rounds;
    withdraws_ = schedule.withdraws;
    const int state_blocks = StateLayout(mixer_.decls).state_blocks();
    const int banks = 1 + 2 * static_cast<int>(schedule.snapshots.size());
    StageSize size{.slots = banks * static_cast<int>(sequences_.size()) + 2, .blocks = 3};
    for (const Sequence& sequence : sequences_) {
      const int tokens = length(sequence) + schedule.drafts;
      size.max_tokens = std::max(size.max_tokens, tokens + 1);
      size.blocks +=
          banks * state_blocks + (paged_ ? (banks + 1) / 2 * ceil_div(tokens, kPageTokens) : 0);
    }
    Stage stage(rig_, size, mixer_.decls);
    Grid result(mixer_.output_dtype, selection_.size(), mixer_.output_cols);
    bank_ = 0;
    run_from(0, stage, schedule, result);
    for (int i = 0; i < std::ssize(schedule.snapshots); ++i) resume(i, stage, schedule, result);
    stage.expect_only_written(mixer_.own);
    return result;
  }

 private:
  // Each sequence has a slot in each bank: its first, then one for each snapshot and one to resume.
  int slot_of(int seq, int bank) const {
    return (bank + 1) * static_cast<int>(sequences_.size()) - seq;
  }

  void run_from(int from, Stage& stage, const Schedule& schedule, Grid& result) {
    for (const std::vector<Piece>& step : plan(sequences_, schedule, gaps_, from)) {
      for (const Piece& piece : step) {
        describe(stage, piece);
        if (from == 0) add_snapshots(stage, piece, schedule);
      }
      const auto decodes = [](const Piece& piece) {
        return piece.generating && piece.rows == 1 + piece.accepted;
      };
      const bool padded = schedule.padded && std::ranges::all_of(step, decodes);
      run_step(stage, step, padded ? 3 : 0, result);
      for (const Piece& piece : step) {
        if (piece.accepted == 0) continue;
        rig_.device().copy(stage.slots().accepted + slot_of(piece.seq, bank_), &piece.accepted,
                           sizeof(piece.accepted));
      }
    }
    for (int row = 0; mixer_.defined_cols && row < result.rows(); ++row) {
      result.clear(row, mixer_.defined_cols(selection_.position(row)));
    }
  }

  void resume(int snapshot, Stage& stage, const Schedule& schedule, const Grid& result) {
    const int from = schedule.snapshots[snapshot];
    bank_ = 2 * snapshot + 2;
    Grid again = result;
    for (int seq = 0; seq < std::ssize(sequences_); ++seq) {
      if (sequences_[seq].prompt < from) continue;
      stage.give_state_blocks(slot_of(seq, bank_));
      stage.copy_state(slot_of(seq, bank_ - 1), slot_of(seq, bank_));
      if (paged_) stage.share_pages(slot_of(seq, 0), slot_of(seq, bank_), from);
      // For a prompt that ends there, since generating rows start where the device says.
      rig_.device().copy(stage.slots().lengths + slot_of(seq, bank_), &from, sizeof(from));
      for (int position = from; position < length(sequences_[seq]); ++position) {
        const int index = selection_.index(seq, position);
        if (index >= 0) std::memset(again.row(index), kPoison, again.row_bytes());
      }
    }
    run_from(from, stage, schedule, again);
    expect_same_bits(again, result, str("Bits '{}', resumed at {}", schedule.name, from),
                     [&](int row) { return selection_.name(row); });
  }

  // For the piece that was described last.
  void add_snapshots(Stage& stage, const Piece& piece, const Schedule& schedule) const {
    for (int i = 0; i < std::ssize(schedule.snapshots); ++i) {
      const int rows_after = piece.start + piece.rows - schedule.snapshots[i];
      if (piece.generating || rows_after < 0 || rows_after >= piece.rows) continue;
      stage.add_snapshot(stage.writer().shape().rows - 1 - rows_after,
                         slot_of(piece.seq, 2 * i + 1));
    }
  }

  void describe(Stage& stage, const Piece& piece) const {
    const int slot = slot_of(piece.seq, bank_);
    const int end = piece.start + piece.rows;
    if (!stage.has_state_blocks(slot)) stage.give_state_blocks(slot);
    if (paged_) stage.give_pages(slot, end + piece.rejected);
    if (const int drafts = piece.accepted + piece.rejected; drafts > 0) {
      stage.writer().add_verifying(slot, drafts);
      std::vector<int32_t> tokens(drafts);
      if (withdraws_ && piece.rejected > 0) tokens[piece.accepted] = kNoDraft;
      stage.writer().patch(SlotTable::kTokens, slot, piece.start + 1, tokens);
    } else if (piece.generating) {
      stage.writer().add_generating(slot, piece.rows, true);
    } else {
      stage.writer().add_prompt(slot, piece.start, piece.rows, end == sequences_[piece.seq].prompt);
    }
  }

  // What a Batch points to.
  struct Narrowed {
    Batch batch;
    std::vector<SeqInfo> prompts;
    std::vector<Snapshot> snapshots;
  };

  // Of the step that was described last.
  void narrow(Stage& stage, std::span<const Piece> runs, Narrowed& narrowed) const {
    const StepWriter& writer = stage.writer();
    StepShape shape = writer.shape();
    shape.rows = shape.generating_rows;
    shape.seqs = static_cast<int>(runs.size());
    shape.samples = 0;
    for (const Piece& run : runs.subspan(shape.generating_seqs)) {
      const int slot = slot_of(run.seq, bank_);
      const SeqInfo& whole = *std::ranges::find(writer.prompts(), slot, &SeqInfo::slot);
      for (const Snapshot& snapshot : writer.snapshots()) {
        const int offset = snapshot.row - whole.first_row + whole.start - run.start;
        if (offset < 0 || offset >= run.rows) continue;
        narrowed.snapshots.push_back({shape.rows + offset, snapshot.slot});
      }
      narrowed.prompts.push_back({slot, run.start, shape.rows, run.rows, 0, 0, run.since});
      shape.rows += run.rows;
    }
    narrowed.batch = {.shape = shape,
                      .prompts = narrowed.prompts,
                      .rows = rig_.array<RowInfo>(shape.rows),
                      .seqs = rig_.array<SeqInfo>(shape.seqs),
                      .slots = stage.slots(),
                      .snapshots = narrowed.snapshots};
  }

  std::vector<DeviceGrid> make_sides(std::span<const Piece> step, int padding) const {
    std::vector<Place> places;
    for (const Piece& piece : step) {
      const int end = piece.start + piece.rows;
      for (int at = piece.start; at < end; ++at) places.push_back({piece.seq, at});
      for (int at = end; at < end + piece.rejected; ++at) {
        places.push_back(withdraws_ ? Place() : Place{Place::kWrongDraft, at});
      }
    }
    places.resize(places.size() + padding);
    std::vector<DeviceGrid> sides;
    sides.reserve(mixer_.sides.size());
    for (const SideInput& make : mixer_.sides) sides.emplace_back(rig_, make(places));
    return sides;
  }

  void run_step(Stage& stage, std::span<const Piece> whole, int padding, Grid& result) {
    const std::vector<Piece> step = without_gaps(whole, gaps_);
    const bool narrows = !gaps_.empty() && !stage.writer().prompts().empty();
    Narrowed narrowed;
    if (narrows) narrow(stage, step, narrowed);
    const Batch& batch = narrows ? narrowed.batch : stage.batch();
    const int real_rows = narrows ? batch.shape.rows : stage.writer().shape().rows;
    const int rows = real_rows + padding;
    const std::vector<DeviceGrid> side_grids = make_sides(step, padding);
    std::vector<Tensor> sides;
    sides.reserve(side_grids.size());
    for (const DeviceGrid& grid : side_grids) sides.push_back(grid.tensor());
    auto* outcomes = withdraws_ ? rig_.array<DraftOutcome>(rows) : nullptr;
    const DeviceGrid x(rig_, DType::kBF16, rows, mixer_.input_cols);
    const DeviceGrid out(rig_, mixer_.output_dtype, rows, mixer_.output_cols);
    std::vector<int> places;
    for (const Piece& piece : step) {
      const Tensor part = x.tensor().row_range(static_cast<int>(places.size()), piece.rows);
      if (!piece.generating && sequences_[piece.seq].zero_prompt) {
        rig_.device().fill(part.data, 0, part.rows * part.stride * sizeof(uint16_t));
      } else {
        tape_.write(part, piece.seq, piece.start);
      }
      for (int i = 0; i < piece.rows; ++i) {
        places.push_back(selection_.index(piece.seq, piece.start + i));
      }
      tape_.write(x.tensor().row_range(static_cast<int>(places.size()), piece.rejected), -2,
                  piece.start);
      places.insert(places.end(), piece.rejected, -1);
    }
    tape_.write(x.tensor().row_range(real_rows, padding), -1, 0);
    std::vector<int> wanted;
    for (int row = 0; row < rows; ++row) {
      if (row >= real_rows || (is_judge_ ? selection_.is_judged(places[row]) : places[row] >= 0)) {
        wanted.push_back(row);
      }
    }

    constexpr int kMaxWatchedRows = 100;
    const auto inputs = [&] {
      const int watched = std::min(rows, kMaxWatchedRows);
      return rig_.download(x.tensor().data, DType::kBF16, watched,
                           static_cast<int>(x.tensor().stride));
    };
    const Grid before = inputs();
    const auto ops = [&] {
      if (withdraws_ && batch.shape.draft_rows > 0)
        rig_.backend().take_drafts({stage.batch(), outcomes});
      if (narrows) rig_.backend().narrow_step({&stage.batch(), &batch});
      call_({stage, x.tensor(), out.tensor(), wanted, batch, sides, rounds_});
    };
    stage.run_step(ops, padding, padding > 0 ? Launch::kFromGraph : Launch::kDirect);
    expect_same_bits(inputs(), before, "The inputs changed");
    collect(out, places, result);
  }

  void collect(const DeviceGrid& out, std::span<const int> places, Grid& result) const {
    if (std::ranges::min(places) < 0) {
      for (size_t row = 0; row < places.size(); ++row) {
        if (places[row] < 0) continue;
        rig_.download(result.row(places[row]), out.tensor().row<void>(row), result.row_bytes());
      }
      return;
    }
    const Grid values = out.read("out");
    std::vector<int> padding;
    for (int row = 0; row < values.rows(); ++row) {
      if (row >= std::ssize(places)) {
        padding.push_back(row);
      } else {
        std::memcpy(result.row(places[row]), values.row(row), result.row_bytes());
      }
    }
    if (padding.empty() || mixer_.defined_cols) return;
    const Grid zeros =
        random_grid(0, values.dtype(), static_cast<int>(padding.size()), values.cols(), 0);
    expect_close(values.pick(padding), zeros, {}, "Padding rows");
  }

  Rig& rig_;
  const Mixer& mixer_;
  std::span<const Sequence> sequences_;
  Gaps all_gaps_;
  const Selection& selection_;
  Mixer::Call call_;
  Tape tape_;
  bool paged_;
  bool is_judge_;
  int bank_ = 0;  // In which the sequences are running.
  // Of the schedule that is running.
  Gaps gaps_;
  bool rounds_ = false;
  bool withdraws_ = false;
};

// `filled` ran without the gaps. Its rows whose windows reach into one become those of `result`.
void hide_gaps(Grid& filled, const Grid& result, const Selection& selection, Gaps gaps,
               int window) {
  for (int row = 0; row < result.rows(); ++row) {
    const int position = selection.position(row);
    const auto shows = [&](const PositionRange& gap) {
      return position >= gap.end && position < gap.end + window - 1;
    };
    if (std::ranges::any_of(gaps, shows))
      std::memcpy(filled.row(row), result.row(row), result.row_bytes());
  }
}

}  // namespace

SideInput drawn_from(Grid rows) {
  return [rows = std::move(rows)](std::span<const Place> places) {
    std::vector<int> picks;
    for (const Place& place : places) picks.push_back(random_below(place.key(), 0, rows.rows()));
    return rows.pick(picks);
  };
}

Scenario page_edges() {
  return {{{1, 20}, {63, 6}, {64, 5}, {700, 9}, {65, 4}},
          {{.name = "alone, with whole prompts", .concurrency = 1},
           {.name = "staggered and padded, in chunks of 64",
            .chunk = 64,
            .staggered = true,
            .padded = true},
           {.name = "together, in chunks of 192, replaying 3", .chunk = 192, .replay = 3},
           {.name = "together, in chunks of 448, replaying all",
            .chunk = 448,
            .replay = Schedule::kAll}}};
}

Scenario speculating(int drafts) {
  return {
      {{1, 90}, {61, 40}, {123, 75}, {200, 9}},
      {{.name = "without drafts"},
       {.name = "with drafts, beside prompts", .chunk = 64, .staggered = true, .drafts = drafts},
       {.name = "with drafts, padded", .padded = true, .drafts = drafts}}};
}

Scenario crowd() {
  Scenario scenario{
      .schedules = {{.name = "together"},
                    {.name = "seven at a time, padded", .concurrency = 7, .padded = true}}};
  for (int seq = 0; seq < 140; ++seq) {
    int generated = 0;
    for (const int survivors : {1, 3, 9, 17, 33, 65, 140}) generated += seq < survivors ? 1 : 0;
    scenario.sequences.push_back({seq % 10 == 0 ? 300 - 2 * seq : 1 + seq % 13, generated});
  }
  return scenario;
}

Scenario long_context(int tokens) {
  // The shorter ones cross a power of two while they generate.
  const int quarter = static_cast<int>(std::bit_floor(static_cast<unsigned>(tokens / 4)));
  return {{{tokens, 3}, {quarter - 4, 8}, {250, 70}},
          {{.name = "together"},
           {.name = "alone, in chunks of 1984, replaying all",
            .chunk = 1984,
            .replay = Schedule::kAll,
            .concurrency = 1}}};
}

Grid check_mixer(Rig& rig, const Mixer& mixer, const Scenario& scenario) {
  const Selection selection(scenario.sequences, scenario.gaps, mixer.judge_every);
  const Schedule& first = scenario.schedules[0];
  const auto expected = on_reference([&](Rig& judge) {
    Runner runner(judge, mixer, scenario, selection, true);
    const Schedule plain{.chunk = 1024, .replay = Schedule::kAll};
    return std::vector{runner.run(mixer.looks_ahead ? first : plain).pick(selection.judged())};
  });

  SCOPED_TRACE("Row s2@65g is sequence 2 at position 65, which was generated.");
  Runner runner(rig, mixer, scenario, selection, false);
  const auto name_row = [&](int row) { return selection.name(row); };
  Grid result = runner.run(first);
  expect_close(result.pick(selection.judged()), expected[0], mixer.tolerance,
               "out, " + first.name + ", against the reference",
               [&](int row) { return selection.name(selection.judged()[row]); });
  for (const Schedule& schedule : std::span(scenario.schedules).subspan(1)) {
    Grid other = runner.run(schedule);
    if (schedule.fills_gaps) hide_gaps(other, result, selection, scenario.gaps, mixer.window);
    expect_same_bits(other, result, str("Bits '{}' against '{}'", schedule.name, first.name),
                     name_row);
  }
  if (mixer.rounding != Rounding::kNone) {
    expect_rounded(runner.run(first, true), result, mixer.rounding, "The rounded out", name_row);
  }
  return result;
}

}  // namespace plait::conformance
