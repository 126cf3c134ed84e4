// Three ranks, each a thread with a back end of its own.
#include <gtest/gtest.h>

#include <thread>

#include "backends/xpu/backend.h"
#include "base/hash.h"
#include "parallel/shared_memory.h"

namespace plait::xpu {
namespace {

constexpr int kRanks = 3;
constexpr Layout kLayout{.tensor = kRanks};

using Bytes = std::vector<uint8_t>;

// What each rank has for each other, one after the other. `piece(i)` gives the pair's number.
Bytes pieces(size_t bytes, int turn, const std::function<int(int)>& piece) {
  Bytes all(kRanks * bytes);
  for (int i = 0; i < kRanks; ++i) {
    const uint64_t key = keyed_bits(turn, piece(i));
    for (size_t at = 0; at < bytes; ++at)
      all[i * bytes + at] = static_cast<uint8_t>(mix64(key + at));
  }
  return all;
}

// Directly, and then twice from a graph, each time with other contents.
void exchange(Device& device, Transport& transport, int rank, size_t bytes) {
  const size_t all_bytes = kRanks * bytes;
  const int before = (rank + kRanks - 1) % kRanks;
  const Buffer memory = device.allocate(4 * all_bytes);
  const auto region = [&](int i) { return static_cast<std::byte*>(memory.get()) + i * all_bytes; };
  const auto work = [&] {
    transport.all_gather(region(0), region(1), bytes);
    transport.all_to_all(region(0), region(2), bytes);
    // The first sends nothing, and each later one more.
    transport.shift({region(0), rank * bytes}, {region(3), before * bytes});
  };
  const auto graph = device.capture(work);
  ASSERT_NE(graph, nullptr);
  for (int turn = 0; turn < 3; ++turn) {
    const auto sent_by = [&](int from) {
      return pieces(bytes, turn, [&](int to) { return from * kRanks + to; });
    };
    const auto holds = [&](int index, const Bytes& expected, size_t count) {
      Bytes got(count);
      device.copy(got.data(), region(index), count);
      device.synchronize();
      return std::equal(got.begin(), got.end(), expected.begin());
    };
    device.copy(region(0), sent_by(rank).data(), all_bytes);
    turn == 0 ? work() : graph->replay();
    EXPECT_TRUE(holds(1, pieces(bytes, turn, [&](int from) { return from * kRanks; }), all_bytes));
    EXPECT_TRUE(
        holds(2, pieces(bytes, turn, [&](int from) { return from * kRanks + rank; }), all_bytes));
    EXPECT_TRUE(holds(3, sent_by(before), before * bytes));
  }
}

TEST(StagedTransport, ExchangesMessagesOfOneRoundAndOfSeveral) {
  if (const auto reason = unavailable_reason()) GTEST_SKIP() << *reason;
  const Descriptor memory = make_shared_memory(kLayout);
  std::vector<std::jthread> ranks(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) {
    ranks[rank] = std::jthread([&, rank, backend = make_backend()] {
      const auto transport = join_group(
          *backend, join_shared_memory(memory, kLayout, Axis::kTensor, rank), kRanks, rank);
      for (const size_t bytes : {7, 4096, 4'200'001})
        exchange(backend->device(), *transport, rank, bytes);
    });
  }
}

}  // namespace
}  // namespace plait::xpu
