// begin_step, and the ops that move rows.
#include <gtest/gtest.h>

#include <cstring>
#include <utility>

#include "backends/conformance/harness/compare.h"
#include "backends/conformance/harness/stage.h"
#include "backends/conformance/harness/suite.h"
#include "backends/conformance/harness/weights.h"
#include "ops/dummy.h"

namespace plait::conformance {
namespace {

std::vector<int32_t> random_tokens(uint64_t seed, int count, int vocabulary) {
  std::vector<int32_t> tokens(count);
  for (int i = 0; i < count; ++i) tokens[i] = random_below(seed, i, vocabulary);
  return tokens;
}

constexpr const char* kTableNames[] = {"rows",   "seqs",  "sample_rows",  "lengths",
                                       "tokens", "pages", "state blocks", "settings"};

// Three steps: prompts; generating rows beside prompt chunks; a padded step. Gives every table
// after each of them.
std::vector<Grid> run_steps(Rig& rig, int seqs) {
  const StageSize size{.slots = seqs + 1, .max_tokens = 1500, .blocks = 3 * seqs + 30};
  Stage stage(rig, size,
              {{.unit_bytes = 4}, {.kind = StateKind::kRecurrent, .unit_bytes = 256, .units = 2}});
  std::vector<Grid> tables;
  const auto step = [&](int padding, Launch launch) {
    stage.run_step([] {}, padding, launch);
    const Batch& batch = stage.batch();
    const auto add = [&](const void* table, int rows, int cols) {
      tables.push_back(rig.download(table, DType::kI32, rows, cols));
    };
    add(batch.rows, batch.shape.rows + 1, 4);
    // Without the padding of its type.
    Grid seqs = rig.download(batch.seqs, DType::kI32, batch.shape.seqs + 1, sizeof(SeqInfo) / 4);
    for (int row = 0; row < seqs.rows(); ++row) {
      for (int col = offsetof(SeqInfo, since) / 4 + 1; col < seqs.cols(); ++col)
        seqs.set(row, col, 0);
    }
    tables.push_back(seqs);
    add(batch.sample_rows, batch.shape.samples + 1, 1);
    add(batch.slots.lengths, size.slots, 1);
    add(batch.slots.tokens, size.slots, size.max_tokens);
    add(batch.slots.pages, size.slots, batch.slots.max_pages);
    add(batch.slots.blocks, size.slots, batch.slots.state_blocks);
    add(batch.slots.settings, size.slots, sizeof(SamplerSettings) / sizeof(int32_t));
  };

  StepWriter& writer = stage.writer();
  for (int slot = seqs; slot > 0; --slot) {
    const int rows = slot == 1 ? 128 : 1 + slot % 7;
    writer.patch(SlotTable::kTokens, slot, 0, random_tokens(slot, slot == 1 ? 1400 : 20, 9999));
    writer.patch_settings(slot, {.key = keyed_bits(1, slot), .top_k = slot});
    stage.give_state_blocks(slot);
    stage.give_pages(slot, rows);
    writer.add_prompt(slot, 0, rows, slot % 3 != 1);
  }
  step(0, Launch::kDirect);

  for (int slot = 2; slot <= seqs; ++slot) writer.add_generating(slot, 1 + slot % 3, slot % 4 != 0);
  stage.give_pages(1, 1300);
  writer.add_prompt(1, 128, 1172, true);
  step(0, Launch::kDirect);

  writer.patch(SlotTable::kTokens, 1, 1300, random_tokens(0, 1, 9999));
  for (int slot = 1; slot <= seqs; slot += 2) writer.add_generating(slot, 1, true);
  step(5, Launch::kFromGraph);
  return tables;
}

Case begin_step(const char* name, int seqs) {
  return {"begin_step", name, [=](Rig& rig) {
            const auto want = on_reference([&](Rig& judge) { return run_steps(judge, seqs); });
            const auto got = run_steps(rig, seqs);
            constexpr size_t kTables = std::size(kTableNames);
            for (size_t i = 0; i < want.size(); ++i) {
              const std::string what =
                  kTableNames[i % kTables] + (" after step " + std::to_string(i / kTables));
              if (!expect_same_bits(got[i], want[i], what)) return;
            }
          }};
}

Case embed(const char* name, int vocabulary, int width, bool dummy) {
  const auto body = [=](Rig& rig) {
    const MatrixShape shape{.rows = vocabulary, .cols = width};
    const DummyWeights formula = *Weights::dummy(5, shape).source().dummy;
    const Matrix* table =
        rig.load((dummy ? Weights::dummy(5, shape) : Weights::dummy_as_parts(5, shape)).source());
    Stage stage(rig, {.slots = 1, .max_tokens = 302});
    std::vector<int32_t> tokens = random_tokens(1, 301, vocabulary);
    tokens[0] = vocabulary - 1;
    stage.writer().patch(SlotTable::kTokens, 0, 0, tokens);

    const auto check = [&](std::span<const int32_t> expected, int padding) {
      Grid want(DType::kBF16, static_cast<int>(expected.size()), width);
      for (int row = 0; row < want.rows(); ++row) {
        for (int col = 0; col < width; ++col) {
          const uint64_t index = uint64_t{1} * expected[row] * width + col;
          want.set(row, col, dummy_unit(formula.seed, index) * formula.limit);
        }
      }
      const DeviceGrid out(rig, DType::kBF16, want.rows(), width);
      stage.run_step([&] { rig.backend().embed({&stage.batch(), table, out.tensor()}); }, padding);
      expect_same_bits(out.read("out"), want, "out against the formula");
    };
    stage.writer().add_prompt(0, 0, 300, true);
    check(std::span(tokens).first(300), 0);
    stage.writer().add_generating(0, 1, true);
    check(std::vector{tokens[300], 0, 0}, 2);
  };
  return {"embed", name, body, Case::kKnownAnswer};
}

void gather_rows(Rig& rig) {
  for (const auto& [rows, width] : {std::pair(1, 8), {5, 576}, {300, 5120}}) {
    const Grid values = random_grid(1, DType::kBF16, 70, width);
    const std::vector<int32_t> picks = random_tokens(2, rows, values.rows());
    const DeviceGrid x(rig, values);
    const DeviceGrid out(rig, DType::kBF16, rows, width);
    const int32_t* indices = rig.constant(picks);
    rig.run([&] { rig.backend().gather_rows({x.tensor(), indices, out.tensor()}); });
    expect_same_bits(out.read("out"), values.pick(picks), "out");
  }
}

// Each prompt has three runs, the first of which goes on from an earlier step.
Case narrow_step(const char* name, int generating, int prompts) {
  const auto body = [=](Rig& rig) {
    Stage stage(rig, {.slots = generating + prompts, .max_tokens = 800});
    StepWriter& writer = stage.writer();
    std::vector<std::vector<int32_t>> tokens;
    for (int slot = 0; slot < generating + prompts; ++slot) {
      writer.patch(SlotTable::kTokens, slot, 0,
                   tokens.emplace_back(random_tokens(slot, 800, 9999)));
      writer.add_prompt(slot, 0, 1 + slot % 64, false);
    }
    stage.run_step([] {});

    std::vector<SeqInfo> seqs;
    int rows = 0;
    const auto add = [&](SeqInfo seq) {
      seq.first_row = std::exchange(rows, rows + seq.rows);
      seqs.push_back(seq);
    };
    for (int slot = 0; slot < generating; ++slot) {
      writer.add_verifying(slot, slot % 3);
      add({.slot = slot, .start = 1 + slot % 64, .rows = 1 + slot % 3, .drafts = slot % 3});
    }
    for (int slot = generating; slot < generating + prompts; ++slot) {
      const int last_rows = slot == generating ? 600 : 1 + slot % 9;
      writer.add_prompt(slot, 64, 37 + last_rows, true);
      add({.slot = slot, .start = 64, .rows = 1, .since = slot % 60});
      add({.slot = slot, .start = 67, .rows = 33, .since = 67});
      add({.slot = slot, .start = 101, .rows = last_rows, .since = 101});
    }
    const auto count = static_cast<int>(seqs.size());
    Batch narrowed{.shape = writer.shape(),
                   .prompts = std::span(seqs).subspan(generating),
                   .rows = rig.array<RowInfo>(rows + 1),
                   .seqs = rig.array<SeqInfo>(count + 1),
                   .slots = stage.slots()};
    narrowed.shape.rows = rows;
    narrowed.shape.seqs = count;
    narrowed.shape.samples = 0;
    stage.run_step([&] { rig.backend().narrow_step({&stage.batch(), &narrowed}); });

    // Each table's last row stays poison.
    constexpr int kSeqWords = offsetof(SeqInfo, since) / 4 + 1;
    Grid want_rows(DType::kI32, rows + 1, 4);
    Grid want_seqs(DType::kI32, count + 1, kSeqWords);
    Grid got_seqs = want_seqs;
    const Grid padded = rig.download(narrowed.seqs, DType::kI32, count + 1, sizeof(SeqInfo) / 4);
    for (int i = 0; i <= count; ++i)
      std::memcpy(got_seqs.row(i), padded.row(i), got_seqs.row_bytes());
    for (int i = 0; i < count; ++i) {
      const SeqInfo& seq = seqs[i];
      std::memcpy(want_seqs.row(i), &seq, want_seqs.row_bytes());
      for (int row = 0; row < seq.rows; ++row) {
        const RowInfo info{seq.slot, seq.start + row, tokens[seq.slot][seq.start + row], i};
        std::memcpy(want_rows.row(seq.first_row + row), &info, sizeof(info));
      }
    }
    expect_same_bits(got_seqs, want_seqs, "seqs");
    expect_same_bits(rig.download(narrowed.rows, DType::kI32, rows + 1, 4), want_rows, "rows");
  };
  return {"narrow_step", name, body, Case::kKnownAnswer};
}

const Case kCases[] = {
    narrow_step("one_prompt", 0, 1),
    narrow_step("no_runs", 3, 0),
    narrow_step("mixed", 5, 3),
    narrow_step("runs_450", 150, 150),
    begin_step("one_sequence", 1),
    begin_step("sequences_9", 9),
    begin_step("sequences_1100", 1100),
    embed("from_parts", 257, 576, false),
    embed("narrow", 70, 8, false),
    embed("dummy", 257, 576, true),
    embed("large_27b_dummy", 248320, 5120, true),
    {"gather_rows", "repeats_and_gaps", gather_rows, Case::kKnownAnswer},
};

}  // namespace
}  // namespace plait::conformance
