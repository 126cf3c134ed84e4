#include "parallel/ranks.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "base/format.h"
#include "base/log.h"

namespace plait {
namespace {

using namespace std::chrono_literals;

// Silence is counted in ticks and not by the clock, so that a suspended host is no fault.
constexpr auto kTick = 100ms;
constexpr auto kMostSilence = 15s;
constexpr auto kTimeToStart = 30min;  // A rank may have a model to download before it joins.
constexpr auto kPulse = 1s;
constexpr auto kGrace = 3s;
constexpr auto kTimeToLeave = 10s;

// False if it was told to stop.
bool pause(std::chrono::milliseconds time, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  return !std::condition_variable_any().wait_for(lock, stop, time,
                                                 [&] { return stop.stop_requested(); });
}

[[noreturn]] void end_process() {
  std::fflush(nullptr);
  std::_Exit(EXIT_FAILURE);
}

}  // namespace

Ranks::Ranks(const Layout& layout, int rank, std::vector<std::unique_ptr<Wire>> wires)
    : layout_(layout), rank_(rank) {
  for (std::unique_ptr<Wire>& wire : wires) {
    Peer& added = peers_.emplace_back();
    added.rank = rank == 0 ? static_cast<int>(peers_.size()) : 0;
    added.wire = std::move(wire);
  }
  for (Peer& other : peers_) {
    threads_.emplace_back([this, &other](const std::stop_token& stop) { listen(other, stop); });
    threads_.emplace_back([this, &other](const std::stop_token& stop) { keep_pulse(other, stop); });
  }
}

Ranks::~Ranks() {
  if (failed()) end_process();
  {
    const std::lock_guard lock(mutex_);
    leaving_ = true;
  }
  if (rank_ == 0) {
    for (Peer& other : peers_) post(other, Kind::kFarewell);
  }
  for (std::jthread& thread : threads_) thread.request_stop();
}

// The kind comes last, where it is cheap to take off. A broken wire is for `listen` to report.
bool Ranks::post(Peer& to, Kind kind, std::span<const std::byte> bytes) {
  std::vector<std::byte> framed(bytes.size() + 1, static_cast<std::byte>(kind));
  std::ranges::copy(bytes, framed.begin());
  const std::lock_guard lock(to.sending);
  try {
    to.wire->send(framed);
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

void Ranks::send(int rank, const Message& message) {
  if (!failed()) post(peer(rank), Kind::kData, message.bytes());
}

Message Ranks::receive(int rank) {
  Peer& from = peer(rank);
  std::unique_lock lock(mutex_);
  from.arrived.wait(lock, [&] { return fault_ || from.gone || !from.inbox.empty(); });
  if (fault_) throw Error(*fault_);
  if (from.inbox.empty()) throw Dismissed();
  Message message = std::move(from.inbox.front());
  from.inbox.pop_front();
  return message;
}

std::vector<Message> Ranks::gather(Message message) {
  std::vector<Message> all;
  if (rank_ != 0) {
    send(0, message);
    return all;
  }
  all.push_back(std::move(message));
  for (const Peer& other : peers_) all.push_back(receive(other.rank));
  return all;
}

Message Ranks::broadcast(Message message) {
  if (rank_ != 0) return receive(0);
  for (const Peer& other : peers_) send(other.rank, message);
  return message;
}

int64_t Ranks::least(int64_t value) {
  for (Message& message : gather(Message::of(value)))
    value = std::min(value, message.take<int64_t>());
  return broadcast(Message::of(value)).take<int64_t>();
}

void Ranks::listen(Peer& from, const std::stop_token& stop) {
  try {
    for (std::chrono::milliseconds silence = -kTimeToStart; !stop.stop_requested();) {
      std::optional<std::vector<std::byte>> bytes = from.wire->receive(kTick);
      silence = bytes ? 0ms : silence + kTick;
      if (silence > kMostSilence)
        throw Error(str("it has been silent for {} s", kMostSilence.count()));
      if (bytes && !take(from, std::move(*bytes))) break;
    }
  } catch (const std::runtime_error& error) {
    return fail(str("rank {} is lost: {}", from.rank, error.what()));
  }
  // This rank may be loading weights, or wait in a collective, and so never learn of the end.
  if (rank_ != 0 && pause(kTimeToLeave, stop)) end_process();
}

// False if no more will come.
bool Ranks::take(Peer& from, std::vector<std::byte> bytes) {
  if (bytes.empty()) throw Error("it does not speak as a rank does");
  const auto kind = static_cast<Kind>(bytes.back());
  bytes.pop_back();
  if (kind == Kind::kPulse) return true;
  if (kind == Kind::kFault) {
    fail(str("rank {} has failed: {}", from.rank, Message(std::move(bytes)).take<std::string>()));
    return false;
  }
  const std::lock_guard lock(mutex_);
  if (kind == Kind::kData) from.inbox.emplace_back(std::move(bytes));
  from.gone = kind != Kind::kData;
  from.arrived.notify_all();
  return !from.gone;
}

void Ranks::keep_pulse(Peer& to, const std::stop_token& stop) {
  while (pause(kPulse, stop) && post(to, Kind::kPulse)) {
  }
}

void Ranks::fail(const std::string& reason) {
  {
    const std::lock_guard lock(mutex_);
    if (fault_ || leaving_) return;
    fault_ = reason;
    log_error("Rank {} stops, and so do all others: {}", rank_, reason);
  }
  std::thread([] {
    std::this_thread::sleep_for(kGrace);
    end_process();
  }).detach();
  if (rank_ != 0) {
    post(peer(0), Kind::kFault, Message::of(reason).bytes());
    // Under a launcher, this rank's end would bring down rank 0 before it has told its clients.
    for (;;) std::this_thread::sleep_for(kGrace);
  }
  for (Peer& other : peers_) other.arrived.notify_all();
  const std::lock_guard lock(callback_mutex_);
  if (on_fault_) on_fault_(reason);
}

bool Ranks::failed() const {
  const std::lock_guard lock(mutex_);
  return fault_.has_value();
}

void Ranks::on_fault(FaultCallback callback) {
  const std::lock_guard lock(callback_mutex_);
  on_fault_ = std::move(callback);
}

}  // namespace plait
