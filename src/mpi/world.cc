// MpiWorld over the C interface of MPI.
#include <mpi.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <map>
#include <stdexcept>
#include <string>
#include <thread>

#include "parallel/mpi_world.h"

namespace plait {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int kTag = 0;

void require(int status) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw std::runtime_error("MPI failed: " + std::string(text.data(), length));
}

int count_of(size_t bytes) {
  if (bytes <= INT_MAX) return static_cast<int>(bytes);
  throw std::runtime_error("a message is beyond MPI's 2 GiB; lower --max-num-batched-tokens");
}

MpiWorld::Place place_in(MPI_Comm comm) {
  MpiWorld::Place place;
  require(MPI_Comm_rank(comm, &place.rank));
  require(MPI_Comm_size(comm, &place.size));
  return place;
}

std::vector<std::byte> receive_probed(const MPI_Status& status) {
  int count = 0;
  require(MPI_Get_count(&status, MPI_BYTE, &count));
  std::vector<std::byte> message(count);
  require(MPI_Recv(message.data(), count, MPI_BYTE, status.MPI_SOURCE, kTag, MPI_COMM_WORLD,
                   MPI_STATUS_IGNORE));
  return message;
}

// The messages of one wire.
struct Tally {
  int64_t sent = 0;
  int64_t received = 0;
};

class MpiWire final : public Wire {
 public:
  MpiWire(int peer, Tally& tally) : peer_(peer), tally_(tally) {}

  void send(std::span<const std::byte> message) override {
    require(send_status_);
    send_status_ =
        MPI_Send(message.data(), count_of(message.size()), MPI_BYTE, peer_, kTag, MPI_COMM_WORLD);
    require(send_status_);
    ++tally_.sent;
  }

  // A blocking receive would spin on a core for as long as the server is idle.
  std::optional<std::vector<std::byte>> receive(std::chrono::milliseconds patience) override {
    const Clock::time_point deadline = Clock::now() + patience;
    for (MPI_Status status; Clock::now() < deadline;) {
      int found = 0;
      require(send_status_);
      require(MPI_Iprobe(peer_, kTag, MPI_COMM_WORLD, &found, &status));
      if (found == 0) {
        std::this_thread::sleep_for(
            std::clamp<Clock::duration>((Clock::now() - last_) / 64, 20us, 1ms));
        continue;
      }
      std::vector<std::byte> message = receive_probed(status);
      ++tally_.received;
      last_ = Clock::now();
      return message;
    }
    return std::nullopt;
  }

 private:
  int peer_;
  Tally& tally_;
  std::atomic<int> send_status_ = MPI_SUCCESS;  // A failure breaks the line in both directions.
  Clock::time_point last_;
};

class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(MPI_Comm comm) : comm_(comm), place_(place_in(comm)) {}

  void all_gather(const void* from, void* to, size_t bytes) override {
    require(MPI_Allgather(from, count_of(bytes), MPI_BYTE, to, count_of(bytes), MPI_BYTE, comm_));
  }

  void all_to_all(const void* from, void* to, size_t bytes) override {
    require(MPI_Alltoall(from, count_of(bytes), MPI_BYTE, to, count_of(bytes), MPI_BYTE, comm_));
  }

  void shift(std::span<const std::byte> from, std::span<std::byte> to) override {
    const auto peer = [&](size_t bytes, int offset) {
      return bytes == 0 ? MPI_PROC_NULL : (place_.rank + place_.size + offset) % place_.size;
    };
    require(MPI_Sendrecv(from.data(), count_of(from.size()), MPI_BYTE, peer(from.size(), 1), kTag,
                         to.data(), count_of(to.size()), MPI_BYTE, peer(to.size(), -1), kTag, comm_,
                         MPI_STATUS_IGNORE));
  }

 private:
  MPI_Comm comm_;
  MpiWorld::Place place_;
};

class World final : public MpiWorld {
 public:
  World() {
    int level = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
    if (level < MPI_THREAD_MULTIPLE) {
      throw std::runtime_error(
          "This MPI library cannot be called from several threads. Use one that has "
          "MPI_THREAD_MULTIPLE.");
    }
    // By default an error ends the job at once, before any client has been told. Groups inherit
    // this.
    require(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
    require(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host_));
  }
  // Finalising waits for all ranks. One that fails must leave at once, which ends the job.
  ~World() override {
    if (std::uncaught_exceptions() == 0 && receive_the_rest()) MPI_Finalize();
  }
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  Place among_all() const override { return place_in(MPI_COMM_WORLD); }
  Place on_host() const override { return place_in(host_); }
  std::unique_ptr<Wire> wire_to(int rank) override {
    return std::make_unique<MpiWire>(rank, tallies_[rank]);
  }

  std::unique_ptr<Transport> join_group(int name) override {
    MPI_Comm comm = MPI_COMM_NULL;
    require(MPI_Comm_split(MPI_COMM_WORLD, name, 0, &comm));
    return std::make_unique<MpiTransport>(comm);
  }

 private:
  // MPI may be finalised only once every message is received, and the last pulses are not.
  bool receive_the_rest() noexcept try {
    const int size = place_in(MPI_COMM_WORLD).size;
    std::vector<int64_t> counts(size);
    for (int peer = 0; peer < size; ++peer) counts[peer] = tallies_[peer].sent;
    require(
        MPI_Alltoall(MPI_IN_PLACE, 1, MPI_INT64_T, counts.data(), 1, MPI_INT64_T, MPI_COMM_WORLD));
    for (int peer = 0; peer < size; ++peer) {
      for (MPI_Status status; tallies_[peer].received < counts[peer]; ++tallies_[peer].received) {
        require(MPI_Probe(peer, kTag, MPI_COMM_WORLD, &status));
        receive_probed(status);
      }
    }
    return true;
  } catch (const std::exception&) {
    return false;
  }

  MPI_Comm host_ = MPI_COMM_NULL;
  std::map<int, Tally> tallies_;  // By peer.
};

}  // namespace
}  // namespace plait

plait::MpiWorld* plait_make_mpi_world() { return new plait::World; }
