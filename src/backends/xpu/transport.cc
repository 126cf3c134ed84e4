// Exchanges between the cards of one host. Each copies its bytes to pinned memory, and its host
// thread waits for them, swaps them over the CPU ranks' transport, and queues the copy back. So a
// captured step is several command graphs, with an exchange between each two.
#include <algorithm>
#include <utility>

#include "backends/xpu/backend.h"
#include "backends/xpu/module.h"

namespace plait::xpu {
namespace {

// Of each rank, in one round.
constexpr size_t kPieceBytes = size_t{4} << 20;

std::byte* bytes_of(void* data) { return static_cast<std::byte*>(data); }
const std::byte* bytes_of(const void* data) { return static_cast<const std::byte*>(data); }

class StagedTransport final : public Transport {
 public:
  StagedTransport(CardBackend& backend, std::unique_ptr<Transport> host, int size, int rank)
      : backend_(backend),
        device_(backend.device()),
        host_(std::move(host)),
        size_(size),
        rank_(rank),
        sent_(device_.allocate_pinned(size * kPieceBytes)),
        received_(device_.allocate_pinned(size * kPieceBytes)),
        lengths_(size) {}

  void all_gather(const void* from, void* to, size_t bytes) override {
    exchange(&Transport::all_gather, 1, from, to, bytes);
  }

  void all_to_all(const void* from, void* to, size_t bytes) override {
    exchange(&Transport::all_to_all, size_, from, to, bytes);
  }

  // All stay for as many rounds as the longest message takes.
  void shift(std::span<const std::byte> from, std::span<std::byte> to) override {
    backend_.interject([this, from, to] {
      const size_t own = from.size();
      host_->all_gather(&own, lengths_.data(), sizeof(own));
      PLAIT_CHECK(lengths_[(rank_ + size_ - 1) % size_] == to.size());
      for (size_t done = 0; done < std::ranges::max(lengths_); done += kPieceBytes) {
        const auto piece_of = [&](auto all) {
          all = all.subspan(std::min(done, all.size()));
          return all.first(std::min(kPieceBytes, all.size()));
        };
        const auto [out, in] = std::pair(piece_of(from), piece_of(to));
        device_.copy(sent_.get(), out.data(), out.size());
        device_.synchronize();
        host_->shift({bytes_of(sent_.get()), out.size()}, {bytes_of(received_.get()), in.size()});
        device_.copy(in.data(), received_.get(), in.size());
      }
    });
  }

 private:
  using Collective = void (Transport::*)(const void*, void*, size_t);

  // Waiting for what is sent also waits for the last round's copy out of `received_`.
  void exchange(Collective collective, int pieces_sent, const void* from, void* to, size_t bytes) {
    for (size_t done = 0; done < bytes; done += kPieceBytes) {
      const size_t count = std::min(kPieceBytes, bytes - done);
      // A message that takes one round has no gaps between its pieces.
      const bool whole = count == bytes;
      for (int i = 0; i < (whole ? 1 : pieces_sent); ++i) {
        device_.copy(bytes_of(sent_.get()) + i * count, bytes_of(from) + i * bytes + done,
                     whole ? pieces_sent * count : count);
      }
      backend_.interject([this, collective, count] {
        device_.synchronize();
        (*host_.*collective)(sent_.get(), received_.get(), count);
      });
      for (int i = 0; i < (whole ? 1 : size_); ++i) {
        device_.copy(bytes_of(to) + i * bytes + done, bytes_of(received_.get()) + i * count,
                     whole ? size_ * count : count);
      }
    }
  }

  CardBackend& backend_;
  Device& device_;
  std::unique_ptr<Transport> host_;
  int size_;
  int rank_;
  Buffer sent_;
  Buffer received_;
  std::vector<size_t> lengths_;  // Of each rank's message in a shift.
};

}  // namespace

std::unique_ptr<Transport> join_group(Backend& backend, std::unique_ptr<Transport> transport,
                                      int size, int rank) {
  return std::make_unique<StagedTransport>(dynamic_cast<CardBackend&>(backend),
                                           std::move(transport), size, rank);
}

}  // namespace plait::xpu
