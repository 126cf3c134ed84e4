// The processes of a layout, as one of them sees the others: messages between rank 0 and each of
// the rest, and a watch on whether they live.
//
// No rank can go on without the others, and one that waits in a collective cannot be woken. So a
// fault ends every process: rank 0 first has a few seconds to tell its clients.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/message.h"
#include "parallel/layout.h"
#include "parallel/wire.h"

namespace plait {

// Rank 0 has ended in good order, while another waited for it.
class Dismissed : public Error {
 public:
  Dismissed() : Error("Rank 0 has ended.") {}
};

// Any thread may call any method, but only one at a time may receive from a given rank.
class Ranks {
 public:
  using FaultCallback = std::function<void(const std::string& reason)>;

  // Rank 0 has wires to ranks 1 and up, in order. Any other has one, to rank 0.
  Ranks(const Layout& layout, int rank, std::vector<std::unique_ptr<Wire>> wires);
  ~Ranks();
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;

  const Layout& layout() const { return layout_; }
  int rank() const { return rank_; }

  void send(int rank, const Message& message);
  // Throws Error after a fault.
  Message receive(int rank);

  // Every rank calls these together. Only rank 0 gets the messages, and only its own is broadcast.
  std::vector<Message> gather(Message message);
  Message broadcast(Message message);
  int64_t least(int64_t value);

  // Starts the end of all ranks.
  void fail(const std::string& reason);
  bool failed() const;
  // It runs on any thread, at most once. An empty one takes its place once it has returned.
  void on_fault(FaultCallback callback);

 private:
  enum class Kind : uint8_t { kData, kPulse, kFault, kFarewell };

  struct Peer {
    int rank = 0;
    std::unique_ptr<Wire> wire;
    std::mutex sending;
    std::deque<Message> inbox;
    std::condition_variable arrived;
    bool gone = false;
  };

  Peer& peer(int rank) { return peers_.at(rank_ == 0 ? rank - 1 : 0); }
  static bool post(Peer& to, Kind kind, std::span<const std::byte> bytes = {});
  void listen(Peer& from, const std::stop_token& stop);
  bool take(Peer& from, std::vector<std::byte> bytes);
  void keep_pulse(Peer& to, const std::stop_token& stop);

  Layout layout_;
  int rank_;
  std::deque<Peer> peers_;
  mutable std::mutex mutex_;  // Guards the inboxes, `gone`, and the next two.
  std::optional<std::string> fault_;
  bool leaving_ = false;
  std::mutex callback_mutex_;
  FaultCallback on_fault_;
  std::vector<std::jthread> threads_;  // Last, because they use the rest.
};

}  // namespace plait
