// The ops of ops/drafts.h and ops/draft_layers.h.
#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "backends/conformance/harness/mixer.h"
#include "backends/conformance/harness/rowwise.h"
#include "backends/conformance/harness/suite.h"
#include "backends/conformance/harness/tolerances.h"

namespace plait::conformance {
namespace {

using Tokens = std::vector<int32_t>;

template <typename T>
std::vector<T> read(Rig& rig, const T* from, size_t count) {
  std::vector<T> values(count);
  rig.download(values.data(), from, count * sizeof(T));
  return values;
}

// Sequence i has slot i, and its history ends with its anchor.
void add_histories(Stage& stage, const std::vector<Tokens>& histories, const Tokens& drafts) {
  for (int slot = 0; slot < std::ssize(histories); ++slot) {
    stage.writer().patch(SlotTable::kTokens, slot, 0, histories[slot]);
    stage.writer().patch_settings(slot, {.key = keyed_bits(5, slot), .temperature = slot * 0.7F});
    stage.writer().add_prompt(slot, 0, static_cast<int>(histories[slot].size()) - 1, false);
  }
  stage.run_step([] {});
  for (int slot = 0; slot < std::ssize(histories); ++slot) {
    stage.writer().add_verifying(slot, drafts[slot]);
  }
}

void look_up_and_accept(Rig& rig) {
  Tokens far(3000, 1);
  std::ranges::copy(Tokens{7, 8, 9, 50, 51, 52}, far.begin() + 1500);
  far.insert(far.end(), {7, 8, 9});
  const std::vector<Tokens> histories{
      {1, 2, 3, 10, 11, 9, 2, 3, 20, 21, 1, 2, 3},  // The longest match wins,
      {2, 3, 10, 9, 2, 3, 20, 21, 22, 2, 3},        // and then the latest.
      {5, 6, 5, 6},                                 // Drafts go on into themselves.
      {4, 3, 10, 11, 5, 3},                         // One token is too short a match.
      {5, 6, 5, 6},
      far};
  const std::vector<Tokens> expected{{10, 11, 9}, {20, 21}, {5, 6, 5, 6, 5}, {}, {}, {50, 51, 52}};
  Stage stage(rig, {.slots = 6, .max_tokens = 3020});
  add_histories(stage, histories, {3, 2, 5, 4, 0, 3});
  auto* outcomes = rig.array<DraftOutcome>(8);
  stage.run_step(
      [&] {
        rig.backend().look_up({stage.batch(), 2, 3});
        rig.backend().take_drafts({stage.batch(), outcomes});
      },
      2, Launch::kFromGraph);

  // The draws: the first two differ from a draft, and a later one that is equal does not count.
  const Batch& batch = stage.batch();
  const int32_t other = 99;
  rig.device().copy(&batch.slots.token(0, 14), &other, sizeof(other));
  rig.device().copy(&batch.slots.token(1, 11), &other, sizeof(other));
  rig.run([&] { rig.backend().accept({batch, outcomes}); });

  const Tokens accepted{1, 0, 5, 0, 0, 3};
  const auto got = read(rig, outcomes, 8);
  const auto seqs = read(rig, batch.seqs, 8);
  const auto rows = read(rig, batch.rows, batch.shape.rows);
  EXPECT_EQ(read(rig, batch.slots.accepted, 6), accepted);
  for (int i = 0; i < 6; ++i) {
    SCOPED_TRACE(i);
    ASSERT_EQ(Tokens(got[i].drafts, got[i].drafts + got[i].count), expected[i]);
    EXPECT_EQ(got[i].accepted, accepted[i]);
    EXPECT_EQ(seqs[i].rows, 1 + got[i].count);
    for (int j = 0, row = seqs[i].first_row + 1; row < seqs[i + 1].first_row; ++j, ++row) {
      EXPECT_EQ(rows[row].slot, j < got[i].count ? i : kPaddingSlot);
      EXPECT_EQ(rows[row].token, j < got[i].count ? expected[i][j] : 0);
    }
    stage.writer().add_generating(i, 1, true);
  }

  stage.run_step([] {});
  const auto next = read(rig, batch.seqs, 6);
  for (int i = 0; i < 6; ++i) {
    EXPECT_EQ(next[i].start, std::ssize(histories[i]) + accepted[i]);
    EXPECT_EQ(next[i].recalled, accepted[i]);
  }
}

Batch draft_batch(Rig& rig, const Batch& step, BeginDraftsArgs how) {
  how.step = step;
  const StepShape shape = BeginDraftsArgs::shape_of(step.shape, how.kind, how.block);
  how.batch = {.shape = shape,
               .rows = rig.array<RowInfo>(shape.rows),
               .seqs = rig.array<SeqInfo>(shape.seqs),
               .sample_rows = rig.array<int32_t>(shape.rows),
               .slots = step.slots};
  rig.run([&] { rig.backend().begin_drafts(how); });
  return how.batch;
}

void begin_drafts(Rig& rig) {
  Stage stage(rig, {.slots = 3, .max_tokens = 20});
  add_histories(stage, {{1, 2, 3}, {4, 5}, {6, 7, 8, 9}}, {2, 0, 1});
  stage.writer().patch(SlotTable::kTokens, 0, 3, Tokens{30});
  stage.run_step([] {}, 1);
  const auto rows_of = [&](const BeginDraftsArgs& how) {
    const Batch batch = draft_batch(rig, stage.batch(), how);
    std::vector<std::array<int, 3>> found;
    for (const RowInfo& row : read(rig, batch.rows, batch.shape.rows)) {
      found.push_back({row.slot, row.position, row.token});
    }
    return found;
  };
  constexpr std::array kNone{kPaddingSlot, 0, 0};
  using Rows = std::vector<std::array<int, 3>>;
  EXPECT_EQ(rows_of({.offset = 0}), (Rows{{0, 2, 3}, kNone, {2, 3, 9}, kNone}));
  EXPECT_EQ(rows_of({.offset = 1}), (Rows{{0, 3, 30}, kNone, kNone, kNone}));
  EXPECT_EQ(rows_of({.kind = BeginDraftsArgs::kBlock, .mask_token = 77}),
            (Rows{{0, 2, 3}, {0, 3, 77}, {0, 4, 77}, kNone, {2, 3, 9}, {2, 4, 77}, kNone}));
  // A block may be shorter than a sequence's drafts, or longer.
  EXPECT_EQ(rows_of({.kind = BeginDraftsArgs::kBlock, .mask_token = 77, .block = 2}),
            (Rows{{0, 2, 3}, {0, 3, 77}, kNone, kNone, {2, 3, 9}, {2, 4, 77}, kNone, kNone}));
  const Batch block =
      draft_batch(rig, stage.batch(), {.kind = BeginDraftsArgs::kBlock, .block = 5});
  Rows seqs;
  for (const SeqInfo& seq : read(rig, block.seqs, 4))
    seqs.push_back({seq.slot, seq.first_row, seq.rows});
  EXPECT_EQ(seqs, (Rows{{0, 0, 5}, {kPaddingSlot, 5, 1}, {2, 10, 5}, {kPaddingSlot, 15, 1}}));
  const auto rows = read(rig, block.rows, 20);
  EXPECT_EQ(rows[14].position, 7);
  EXPECT_EQ(rows[14].seq, 2);
  EXPECT_EQ(rows[19].slot, kPaddingSlot);
}

Case shift_rows(const char* name, int drafts, const Scenario& scenario) {
  return {"shift_rows", name, [=](Rig& rig) {
            const RecentRows shape = RecentRows::for_drafts(264, drafts);
            const StateDecl other{.unit_bytes = 12};
            const auto load = [&](Rig& on) {
              return [&on, shape](const Mixer::Step& step) {
                on.backend().shift_rows(
                    {&step.stage.batch(), shape, step.stage.layout().paged(1), step.x, step.out});
              };
            };
            check_mixer(rig,
                        {.decls = {other, shape.state(), other},
                         .own = {1},
                         .input_cols = shape.width,
                         .output_cols = shape.width,
                         .load = load},
                        scenario);
          }};
}

// Gives the results of the three ops that work on a block.
std::vector<Grid> run_block(Rig& rig) {
  constexpr int kVocabulary = 1003;
  constexpr int kWidth = 576;
  constexpr int kRank = 72;
  Stage stage(rig, {.slots = 4, .max_tokens = 30});
  add_histories(stage, {{1, 2, 3}, {4, 5}, {6, 7, 1002}, {8, 9}}, {7, 0, 15, 1});
  stage.run_step([] {}, 2);
  const Batch batch = draft_batch(rig, stage.batch(), {.kind = BeginDraftsArgs::kBlock});
  const int rows = batch.shape.rows;

  const DeviceGrid x(rig, random_grid(1, DType::kBF16, rows, kWidth));
  const DeviceGrid delta(rig, random_grid(2, DType::kBF16, rows, 3 * kWidth / 16),
                         Rows::kUnaligned);
  const DeviceGrid sum(rig, random_grid(3, DType::kBF16, rows, kWidth));
  const float* base = rig.constant(random_floats(4, 3 * kWidth, -1, 1));

  const DeviceGrid logits(rig, random_grid(5, DType::kF32, rows, kVocabulary));
  const DeviceGrid context(rig, random_grid(6, DType::kBF16, rows, kRank));
  const DeviceGrid books(rig, random_grid(7, DType::kBF16, 2, kVocabulary * kRank));
  Tokens sources(1500);
  for (int i = 0; i < std::ssize(sources); ++i)
    sources[i] = random_below(8, i, 2 * kVocabulary) - kVocabulary;
  const int32_t* on_device = rig.constant(sources);
  const DeviceGrid spread(rig, DType::kF32, rows, static_cast<int>(sources.size()));
  rig.run([&] {
    rig.backend().block_conv({&batch, 3, 16, base, delta.tensor(), x.tensor(), sum.tensor(), true});
    rig.backend().spread_logits({logits.tensor(), on_device, spread.tensor()});
    rig.backend().select_drafts({&batch, logits.tensor(), context.tensor(),
                                 books.tensor().row<uint16_t>(0), books.tensor().row<uint16_t>(1),
                                 20});
  });
  return {sum.read("the sum"), spread.read("the spread logits"),
          rig.download(batch.slots.tokens, DType::kI32, 4, 30)};
}

// The hosts share this code, which tests/e2e/test_parity_drafters.py holds against PyTorch.
void block_ops(Rig& rig) {
  const std::vector<Grid> want = on_reference(run_block);
  const std::vector<Grid> got = run_block(rig);
  expect_close(got[0], want[0], kScalarMath, "The convolution");
  expect_same_bits(got[1], want[1], "The spread logits");
  expect_same_bits(got[2], want[2], "The selected drafts");
}

Case add_logits(const char* name, int vocabulary, int max_rows) {
  const auto body = [=](Rig& rig) {
    const auto load = [](Rig& on) -> RowwiseOp::Calls {
      return {[&on](std::span<const Tensor> t) { on.backend().add_logits({t[0], t[1]}); }};
    };
    const Grid x = random_grid(1, DType::kF32, 3, vocabulary);
    const Grid out = random_grid(2, DType::kF32, 3, vocabulary);
    const Grid sum = check_rowwise(rig, {{{"x", x}, {"out", out, Tolerance{}}}, load, max_rows})[1];
    const int last = vocabulary - 1;
    EXPECT_EQ(sum.at(2, last), static_cast<float>(x.at(2, last) + out.at(2, last)));
  };
  return {"add_logits", name, body};
}

const Case kCases[] = {
    add_logits("vocabulary1003", 1003, 300),
    add_logits("large_vocabulary129280", 129280, 17),
    {"drafts", "look_up_and_accept", look_up_and_accept, Case::kKnownAnswer},
    {"drafts", "batches", begin_drafts, Case::kKnownAnswer},
    {"drafts", "block_ops", block_ops},
    shift_rows("page_edges", 2, page_edges()),
    shift_rows("drafts_6", 6, speculating(6)),
};

}  // namespace
}  // namespace plait::conformance
