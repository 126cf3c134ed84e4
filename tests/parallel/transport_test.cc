#include <gtest/gtest.h>

#include <thread>

#include "base/hash.h"
#include "parallel/shared_memory.h"

namespace plait {
namespace {

constexpr Layout kLayout{.tensor = 3, .pipeline = 2};

std::vector<std::byte> message(uint64_t from, uint64_t to, size_t bytes) {
  std::vector<std::byte> content(bytes);
  for (size_t i = 0; i < bytes; ++i) content[i] = static_cast<std::byte>(mix64(i) + 16 * from + to);
  return content;
}

void append(std::vector<std::byte>& to, const std::vector<std::byte>& more) {
  to.insert(to.end(), more.begin(), more.end());
}

void exchange(Transport& transport, const Members& members, int rank, size_t bytes) {
  std::vector<std::byte> sent;
  std::vector<std::byte> gathered;
  std::vector<std::byte> pieces;
  for (int i = 0; i < members.size; ++i) {
    const int peer = members.first + i * members.stride;
    append(sent, message(rank, peer, bytes));
    append(gathered, message(peer, members.first, bytes));
    append(pieces, message(peer, rank, bytes));
  }
  std::vector<std::byte> received(sent.size());
  transport.all_gather(sent.data(), received.data(), bytes);
  EXPECT_TRUE(received == gathered);
  transport.all_to_all(sent.data(), received.data(), bytes);
  EXPECT_TRUE(received == pieces);

  // The first sends nothing, and each later one more.
  const int place = members.place_of(rank);
  const int before = (place + members.size - 1) % members.size;
  received.resize(before * bytes);
  transport.shift(message(place, 0, place * bytes), received);
  EXPECT_TRUE(received == message(before, 0, before * bytes));
}

TEST(SharedMemory, CrossingGroupsExchangeMessagesOfAnySize) {
  const Descriptor memory = make_shared_memory(kLayout);
  std::vector<std::jthread> ranks(kLayout.ranks());
  for (int rank = 0; rank < kLayout.ranks(); ++rank) {
    ranks[rank] = std::jthread([&, rank] {
      const auto tensor = join_shared_memory(memory, kLayout, Axis::kTensor, rank);
      const auto stages = join_shared_memory(memory, kLayout, Axis::kPipeline, rank);
      for (const size_t bytes : {1, 300'001, 7, 262'144}) {
        exchange(*tensor, kLayout.members(Axis::kTensor, rank), rank, bytes);
        exchange(*stages, kLayout.members(Axis::kPipeline, rank), rank, bytes);
      }
    });
  }
}

}  // namespace
}  // namespace plait
