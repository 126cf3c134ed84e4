// steer and filter, and the scores that only steered requests ask for.
#include <gtest/gtest.h>

#include <cmath>

#include "backends/conformance/harness/compare.h"
#include "backends/conformance/harness/stage.h"
#include "backends/conformance/harness/suite.h"
#include "backends/conformance/harness/tolerances.h"
#include "ops/dummy.h"

namespace plait::conformance {
namespace {

constexpr int kSeqs = 12;
constexpr int kHistory = 700;

// Where a grid is −∞, and what it holds elsewhere.
std::vector<Grid> split_infinities(Grid values) {
  Grid masked(DType::kI32, values.rows(), values.cols());
  for (int row = 0; row < values.rows(); ++row) {
    for (int col = 0; col < values.cols(); ++col) {
      const bool infinite = std::isinf(values.at(row, col));
      masked.set(row, col, infinite ? 1 : 0);
      if (infinite) values.set(row, col, 0);
    }
  }
  return {masked, values};
}

void expect_like_reference(Rig& rig, const std::function<std::vector<Grid>(Rig&)>& compute) {
  const std::vector<Grid> want = on_reference(compute);
  const std::vector<Grid> got = compute(rig);
  for (size_t i = 0; i < want.size(); ++i) {
    const std::vector<Grid> wanted = split_infinities(want[i]);
    const std::vector<Grid> given = split_infinities(got[i]);
    expect_same_bits(given[0], wanted[0], "Which tokens are masked");
    expect_close(given[1], wanted[1], kScalarMath, "The others");
  }
}

// Histories come from few tokens, all over the vocabulary, so that most are repeated.
void add_sequences(Stage& stage, int vocabulary,
                   const std::function<SamplerSettings(int)>& settings) {
  for (int seq = 0; seq < kSeqs; ++seq) {
    std::vector<int32_t> tokens(kHistory + 1);
    for (int i = 0; i <= kHistory; ++i)
      tokens[i] = random_below(seq, random_below(seq + 99, i, 300), vocabulary);
    stage.writer().patch(SlotTable::kTokens, kSeqs - 1 - seq, 0, tokens);
    stage.writer().patch_settings(kSeqs - 1 - seq, settings(seq));
    stage.writer().add_prompt(kSeqs - 1 - seq, 640, 1 + 5 * seq, true);
  }
}

SteeringTable random_table(Rig& rig, int vocabulary) {
  const int words = ceil_div(vocabulary, 32);
  std::vector<Steering> steering(kSeqs);
  std::vector<TokenBias> biases(kSeqs * kMaxBiases);
  std::vector<uint32_t> masks(kSeqs * words);
  for (size_t i = 0; i < masks.size(); ++i) masks[i] = keyed_bits(1, i) | keyed_bits(2, i);
  for (int seq = 0; seq < kSeqs; ++seq) {
    steering[seq] = {.prompt_length = 50 * seq,
                     .repetition = seq % 2 == 1 ? 1.5F : 1,
                     .frequency = seq % 4 >= 2 ? 0.25F : 0,
                     .presence = seq >= 8 ? -1.0F : 0,
                     .bias_count = std::min(vocabulary, seq % 5 * kMaxBiases / 4),
                     .mask = static_cast<MaskKind>(seq % 3)};
    for (int i = 0; i < steering[seq].bias_count; ++i) {
      biases[seq * kMaxBiases + i] = {i * 97 % vocabulary,
                                      i % 7 == 0 ? -INFINITY : 5 * dummy_unit(3, i)};
    }
  }
  const auto upload = [&]<typename T>(const std::vector<T>& values) {
    T* memory = rig.array<T>(values.size());
    rig.device().copy(memory, values.data(), values.size() * sizeof(T));
    return memory;
  };
  return {upload(steering), upload(biases), upload(masks), words};
}

Case steer(const char* name, int vocabulary) {
  return {"steer", name, [=](Rig& rig) {
            expect_like_reference(rig, [=](Rig& on) {
              Stage stage(on, {.slots = kSeqs, .max_tokens = kHistory + 1});
              add_sequences(stage, vocabulary, [](int) { return SamplerSettings{}; });
              const DeviceGrid logits(on, random_grid(1, DType::kF32, kSeqs, vocabulary, 4));
              const DeviceGrid out(on, DType::kF32, kSeqs, vocabulary);
              const SteeringTable table = random_table(on, vocabulary);
              stage.run_step([&] {
                on.backend().steer({&stage.batch(), table, logits.tensor(), out.tensor()});
              });
              return std::vector{logits.read("logits"), out.read("out")};
            });
          }};
}

// Logits a quarter apart tie in many places, and leave no cut in doubt.
Case filter(const char* name, int vocabulary) {
  return {"filter", name, [=](Rig& rig) {
            Grid values = random_grid(1, DType::kF32, kSeqs, vocabulary, 4);
            for (int i = 0; i < kSeqs * vocabulary; ++i) {
              values.set(i / vocabulary, i % vocabulary,
                         std::round(4 * values.at(i / vocabulary, i % vocabulary)) / 4);
            }
            expect_like_reference(rig, [&](Rig& on) {
              Stage stage(on, {.slots = kSeqs, .max_tokens = kHistory + 1});
              add_sequences(stage, vocabulary, [](int seq) {
                return SamplerSettings{.temperature = seq == 0 ? 0 : 0.5F,
                                       .top_k = seq % 3 * 100,
                                       .top_p = seq % 2 == 0 ? 0.7319F : 1,
                                       .min_p = seq >= 8 ? 0.1F : 0};
              });
              const DeviceGrid logits(on, values);
              stage.run_step([&] { on.backend().filter({&stage.batch(), logits.tensor()}); });
              return std::vector{logits.read("logits")};
            });
          }};
}

void listed_logits(Rig& rig) {
  const Grid values = random_grid(1, DType::kF32, 1, 300, 4);
  const DeviceGrid logits(rig, values);
  Stage stage(rig, {.slots = 1, .max_tokens = 2});
  stage.writer().patch(SlotTable::kTokens, 0, 0, std::vector{0, 3});
  stage.writer().patch_settings(0, {.logprobs = 2, .lists = 1, .listed = {299, 7}});
  stage.writer().add_prompt(0, 0, 1, true);
  auto* on_device = rig.array<TokenScore>(1);
  stage.run_step([&] {
    rig.backend().score({.batch = &stage.batch(),
                         .logits = logits.tensor(),
                         .scores = on_device,
                         .as_logits = true});
  });
  TokenScore score{};
  rig.download(&score, on_device, sizeof(score));
  EXPECT_EQ(score.top_count, 2);
  for (const auto& [entry, token] :
       {std::pair{score.actual, 3}, {score.top[0], 299}, {score.top[1], 7}}) {
    EXPECT_EQ(entry.token, token);
    EXPECT_EQ(entry.logprob, values.at(0, token));
  }
}

const Case kCases[] = {
    steer("vocabulary257", 257),
    steer("vocabulary20011", 20011),
    steer("large_vocabulary248320", 248320),
    filter("vocabulary5", 5),
    filter("vocabulary2003", 2003),
    {"score", "listed_logits", listed_logits, Case::kKnownAnswer},
};

}  // namespace
}  // namespace plait::conformance
