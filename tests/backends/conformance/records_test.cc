// The ops of ops/records.h. Index keys are read back in indexer_test.cc.
#include "backends/conformance/harness/entries.h"
#include "backends/conformance/harness/suite.h"
#include "backends/conformance/harness/tolerances.h"

namespace plait::conformance {
namespace {

constexpr StateDecl kOtherPages{.unit_bytes = 12};
constexpr int kUnusedCols = 8;

Case pool_groups(const char* name, int ratio, int drafts, const Scenario& scenario) {
  return {"pool_groups", name, [=](Rig& rig) {
            // The last gates are so far apart that their exponentials overflow.
            Grid x = random_grid(1, DType::kF32, 251, ratio * kLatentWidth, 2);
            for (int row = 0; row < x.rows() && ratio == 2; ++row) {
              for (int col = x.cols() - 16; col < x.cols(); ++col)
                x.set(row, col, 60 * x.at(row, col));
            }
            const StateDecl state = OpenGroups{.drafts = drafts}.state();
            const auto load = [&](Rig& on) {
              return [=, &on, norm = random_norm(on, 2, kLatentWidth)](const Mixer::Step& step) {
                const OpenGroups open{drafts, step.stage.layout().fixed(1)};
                on.backend().pool_groups({&step.batch, ratio, step.sides[0],
                                          ratio == 2 ? open : OpenGroups(), norm, step.out});
              };
            };
            check_mixer(rig,
                        {.decls = {state, state, state},
                         .own = ratio == 2 ? std::vector{1} : std::vector<int>(),
                         .input_cols = kUnusedCols,
                         .output_cols = kLatentWidth,
                         .tolerance = kScalarMath,
                         .load = load,
                         .sides = {drawn_from(x)}},
                        scenario);
          }};
}

struct Store {
  Rounding rounding = Rounding::kNone;
  int ratio = 1;
  bool turns = false;
  bool norms = false;
};

// The entry that a row reads back: as often its newest as an older one.
int wanted_entry(const Place& place, int ratio) {
  const int visible = (place.position + 1) / ratio;
  if (visible == 0) return kNoEntry;
  return place.position % 4 < 2 ? visible - 1 : random_below(place.key(), 1, visible);
}

// With zeros for the query and the window's one entry, and no sink, attention gives exactly half of
// a single record.
Mixer::Call load_read_back(Rig& rig, const Store& store, PagedEntries entries, WindowRing ring) {
  const Norm norm = random_norm(rig, 2, kLatentWidth);
  const float* turning = frequencies(rig, store.turns);
  const float* still = frequencies(rig, false);
  const float* sinks = rig.constant(std::vector{-80.0F});
  return [=, &rig](const Mixer::Step& step) mutable {
    entries.place = step.stage.layout().paged(1);
    ring.place = step.stage.layout().fixed(3);
    const Tensor& zeros = step.sides[1];
    rig.backend().store_entries(
        {&step.batch, step.sides[0], store.norms ? norm : Norm(), turning, entries});
    rig.backend().sparse_attention({&step.batch, zeros, norm, still, ring, false, zeros, sinks,
                                    entries, step.sides[2], step.out});
  };
}

Case store_records(const char* name, const Store& store,
                   const Scenario& scenario = entry_edges(300)) {
  return {
      "store_entries", name, [=](Rig& rig) {
        const PagedEntries entries{{kLatentWidth, store.rounding}, store.ratio};
        const WindowRing ring{
            .window = 1,
            .drafts = scenario.schedules.back().drafts,
            .format = {kLatentWidth, entries.format.packed() ? Rounding::kF8 : Rounding::kNone}};
        const bool exact = !store.turns && !store.norms;
        const SideInput values = drawn_from(exact ? awkward_values(1, 251, kLatentWidth)
                                                  : random_activations(1, 251, kLatentWidth));
        const auto select = [&](std::span<const Place> places) {
          Grid selection(DType::kI32, static_cast<int>(places.size()), 1);
          for (int row = 0; row < selection.rows(); ++row) {
            selection.set(row, 0, wanted_entry(places[row], store.ratio));
          }
          return selection;
        };
        const Grid got = check_mixer(
            rig,
            {.decls = {kOtherPages, entries.state(), kOtherPages, ring.state()},
             .own = {1, 3},
             .input_cols = kUnusedCols,
             .output_cols = kLatentWidth,
             .tolerance = exact                     ? Tolerance{}
                          : entries.format.packed() ? carried_through(store.rounding, kScalarMath)
                                                    : kScalarMath,
             .load = [&](Rig& on) { return load_read_back(on, store, entries, ring); },
             .sides = {values, drawn_from(random_grid(0, DType::kBF16, 1, kLatentWidth, 0)),
                       select}},
            scenario);
        if (!exact) return;

        std::vector<Place> sources;
        for (int seq = 0; seq < std::ssize(scenario.sequences); ++seq) {
          const Sequence& sequence = scenario.sequences[seq];
          for (int at = 0; at < sequence.prompt + sequence.generated; ++at) {
            sources.push_back({seq, (wanted_entry({seq, at}, store.ratio) + 1) * store.ratio - 1});
          }
        }
        Grid want = scaled(rounded(values(sources), store.rounding), 0.5);
        for (int row = 0; row < want.rows(); ++row) {
          if (sources[row].position < 0) want.clear(row);
        }
        expect_close(got, want, {},
                     "Half of a record, read by sparse_attention, against its input");
      }};
}

const Case kCases[] = {
    pool_groups("ratio1", 1, 0, entry_edges(700)),
    pool_groups("ratio2", 2, 0, entry_edges(700)),
    pool_groups("ratio2_crowd", 2, 0, crowd()),
    pool_groups("ratio2_drafts_1", 2, 1, withdrawing(1)),
    pool_groups("ratio2_drafts_4", 2, 4, withdrawing(4)),
    pool_groups("ratio2_drafts_5", 2, 5, withdrawing(5)),

    store_records("bf16_ratio1_exact", {Rounding::kNone, 1}),
    store_records("n4_ratio1_exact", {Rounding::kN4, 1}),
    store_records("n4_ratio2_exact", {Rounding::kN4, 2}),
    store_records("n4_ratio2_exact_drafts_5", {Rounding::kN4, 2}, withdrawing(5)),
    store_records("bf16_ratio2_turned", {Rounding::kNone, 2, true}),
    store_records("bf16_ratio1_turned_normed", {Rounding::kNone, 1, true, true}),
    store_records("n4_ratio2_turned", {Rounding::kN4, 2, true}, entry_edges(700)),
};

}  // namespace
}  // namespace plait::conformance
