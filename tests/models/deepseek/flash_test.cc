// Published figures of DeepSeek-V4.1-Flash.
#include <gtest/gtest.h>

#include "checkpoint/ngram_hashes.h"
#include "models/deepseek/model.h"
#include "support/paths.h"

namespace plait::test {
namespace {

using Numbers = std::vector<uint64_t>;

TEST(DeepSeekFlash, EngramsMultipliers) {
  EXPECT_EQ(ngram_multipliers(1, 4, 99092),
            (Numbers{76632096046245, 4839876093313, 35959672319349, 73987337458391}));
  EXPECT_EQ(ngram_multipliers(14, 4, 99092),
            (Numbers{67716810739261, 51510806800915, 30921347202721, 82619226485591}));
}

TEST(DeepSeekFlash, EngramsPrimes) {
  Numbers primes{prime_from(16'000'000)};
  while (primes.size() < 48) primes.push_back(prime_from(primes.back() + 1));
  EXPECT_EQ((Numbers{primes[0], primes[23], primes[24], primes[47]}),
            (Numbers{16'000'057, 16'000'463, 16'000'477, 16'000'889}));
  EXPECT_EQ(prime_from(primes[0]), primes[0]);
}

TEST(DeepSeekFlash, TheStateOfAToken) {
  const std::filesystem::path path = shared_dir() / "models/configs/deepseek-v4.1-flash.json";
  if (!std::filesystem::exists(path)) GTEST_SKIP() << path << " is absent";
  for (const auto& [cache, bytes] :
       {std::pair<std::optional<DType>, size_t>(std::nullopt, 890), {DType::kBF16, 3200}}) {
    ModelConfig config = read_model_config(path);
    deepseek::settle({.format = LoadFormat::kDummy, .state = {.cache = cache}}, config.vocabulary,
                     *config.deepseek);
    const auto source = make_dummy_weights(0, config.quantization);
    const FormatChoice choice = choose_formats({}, config.quantization);
    ModelBuilder builder(config, *source, choice);
    const auto outline = deepseek::build_model(builder, {});
    size_t declared = 0;
    for (const StateDecl& decl : builder.states()) {
      if (decl.kind == StateKind::kPaged) declared += decl.unit_bytes / decl.ratio;
    }
    EXPECT_EQ(declared, bytes);
    // Alignment adds less than a percent.
    EXPECT_LT(outline->state_layout().block_bytes(), bytes * kPageTokens * 101 / 100);
    EXPECT_EQ(outline->info().reach, 2541);
  }
}

}  // namespace
}  // namespace plait::test
