#include "sim/simulation.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <string>

namespace plait::sim {
namespace {

constexpr int kSeeds = 3000;

// A broken invariant aborts, and the seed must be seen then too.
std::string last_words;

void say_last_words(int /*signal*/) {
  std::ignore = write(STDERR_FILENO, last_words.data(), last_words.size());
}

// --gtest_random_seed=N tries another range of seeds.
TEST(Simulation, EveryRequestGetsWhatItWouldGetAlone) {
  const uint64_t first = uint64_t{kSeeds} * GTEST_FLAG_GET(random_seed);
  std::signal(SIGABRT, say_last_words);
  Coverage coverage;
  for (uint64_t seed = first; seed < first + kSeeds; ++seed) {
    last_words = "seed " + std::to_string(seed) + "\n";
    ASSERT_EQ(simulate(seed, Fault::kNone, coverage), "");
  }
  std::signal(SIGABRT, SIG_DFL);
  for (const char* name : {"preemptions", "cancels", "resets", "replays", "dropped draws",
                           "snapshots restored", "transfers to the host", "transfers back",
                           "hybrid hits", "dense hits", "accepted drafts", "rejected drafts"}) {
    EXPECT_GT(coverage[name], kSeeds / 2) << name;
  }
  for (const char* name : {"hits with a reach", "chunks out of reach", "chunks of several runs",
                           "runs across chunks"}) {
    EXPECT_GT(coverage[name], kSeeds / 20) << name;
  }
}

TEST(Simulation, FindsPlantedBugsWithinAHundredSeeds) {
  for (const Fault fault : {Fault::kSnapshotARowEarly, Fault::kOneBlockNotRestored,
                            Fault::kTransferLandsEarly, Fault::kSaltIgnored, Fault::kResetIgnored,
                            Fault::kOneDraftTooMany, Fault::kReachOneShort}) {
    Coverage coverage;
    std::string found;
    for (int seed = 0; seed < 100 && found.empty(); ++seed) found = simulate(seed, fault, coverage);
    const bool leaks = fault == Fault::kSaltIgnored || fault == Fault::kResetIgnored;
    EXPECT_PRED_FORMAT2(testing::IsSubstring, leaks ? "a hit crossed" : "an answer differs", found)
        << "fault " << static_cast<int>(fault);
  }
}

}  // namespace
}  // namespace plait::sim
