// The checks for an op that mixes a sequence's positions through state.
#pragma once

#include "backends/conformance/harness/compare.h"
#include "backends/conformance/harness/stage.h"
#include "base/hash.h"

namespace plait::conformance {

struct Sequence {
  int prompt = 0;
  int generated = 0;
  bool zero_prompt = false;  // The prompt's input rows are zeros.
};

// One way to cut sequences into steps.
struct Schedule {
  static constexpr int kAll = 8192;

  std::string name;
  int chunk = kAll;        // Prompt rows that a sequence brings to a step.
  int replay = 1;          // Generated rows, likewise.
  int concurrency = kAll;  // Sequences in a step.
  bool staggered = false;  // At most one sequence joins in each step.
  bool padded = false;     // Steps that may be padded are, and run from a graph.
  // Snapshots are taken where a prompt reaches these lengths. When all sequences have ended, each
  // goes on again from each of its snapshots, in another slot.
  std::vector<int> snapshots;
  // Generating sequences bring up to so many drafts. The last few are wrong, and are rejected.
  int drafts = 0;
  bool withdraws = false;   // `take_drafts` makes padding of the wrong ones.
  bool fills_gaps = false;  // The op gets all rows.
};

struct Scenario {
  std::vector<Sequence> sequences;
  std::vector<Schedule> schedules;
  // Ascending positions that prompts leave out: the op gets a narrowed batch.
  std::vector<PositionRange> gaps;
};

// Prompts of 1, 63, 64, 65 and 700 tokens: alone, staggered, chunked, padded and replayed.
Scenario page_edges();
// Answers that cross pages, with none, some or all of up to `drafts` drafts accepted.
Scenario speculating(int drafts);
// 140 short sequences, which finish at different times.
Scenario crowd();
// One sequence of this length beside two shorter ones.
Scenario long_context(int tokens);

// Whose a row of a step is.
struct Place {
  static constexpr int kWrongDraft = -2;

  int seq = -1;       // Negative for padding and wrong drafts.
  int position = -1;  // Negative for padding.

  uint64_t key() const { return keyed_bits(seq, position); }
};

// Makes a step's rows of a further input.
using SideInput = std::function<Grid(std::span<const Place>)>;
// Gives each place one of these rows.
SideInput drawn_from(Grid rows);

struct Mixer {
  struct Step {
    const Stage& stage;
    Tensor x;
    Tensor out;
    std::span<const int> wanted_rows;  // The reference may leave the other outputs unwritten.
    const Batch& batch;                // The stage's, or a narrowed one.
    std::span<const Tensor> sides;
    bool rounds;
  };
  using Call = std::function<void(const Step&)>;

  std::vector<StateDecl> decls;  // With other layers' around the op's own.
  std::vector<StateId> own;
  int input_cols = 0;
  int output_cols = 0;
  Tolerance tolerance;
  // The reference judges generated rows, those near a prompt's ends, and one in this many others.
  int judge_every = 1;
  std::function<Call(Rig&)> load;

  std::vector<SideInput> sides;
  DType output_dtype = DType::kBF16;
  // How many of a position's outputs are defined. Absent: all are, and padding rows get zeros.
  std::function<int(int)> defined_cols;
  // What the op does to its output with Step::rounds.
  Rounding rounding = Rounding::kNone;
  // A row depends on those after it in its step, so all schedules must cut answers alike.
  bool looks_ahead = false;
  int window = 0;  // From the last row of one that begins at a gap's end, the gap does not show.
};

// Judges the first schedule by the reference, and expects the same bits from all the others.
// Returns the first one's collected rows, in order of sequence and position.
Grid check_mixer(Rig& rig, const Mixer& mixer, const Scenario& scenario);

}  // namespace plait::conformance
