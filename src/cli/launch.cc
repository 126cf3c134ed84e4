#include "cli/launch.h"

#include <sys/socket.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include "base/format.h"
#include "base/log.h"
#include "parallel/shared_memory.h"
#include "parallel/sockets.h"

namespace plait {
namespace {

using namespace std::chrono_literals;

constexpr const char* kMasterAddress = "127.0.0.1";
constexpr int kMasterPort = 29501;
constexpr auto kPatience = std::chrono::seconds(30min);  // A node may have a model to download.
constexpr std::string_view kGreeting = "plait rank";
// What a child inherits, on the first node.
constexpr int kInheritedWire = Children::kFirstInherited;
constexpr int kInheritedMemory = kInheritedWire + 1;

// How many processes a launcher has started, by what it leaves in their environment.
int launched_processes() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const char* value = std::getenv(name))
      return static_cast<int>(std::strtol(value, nullptr, 10));
  }
  return 1;
}

void check_nodes(const ParallelFlags& flags) {
  if (flags.nodes == 1 && (flags.master_address || flags.master_port)) {
    throw ConfigError(
        "--master-addr and --master-port are for several nodes. Add --nnodes, or drop them.");
  }
  if (flags.node >= flags.nodes) {
    throw ConfigError(
        str("--node-rank {} must be below --nnodes, which is {}.", flags.node, flags.nodes));
  }
  if (flags.headless && flags.node == 0) {
    throw ConfigError(
        "--headless is for a --node-rank above 0, since node 0 serves. Drop the flag.");
  }
  if (flags.layout.ranks() % flags.nodes != 0) {
    throw ConfigError(
        str("--nnodes {} does not divide the {} ranks that the parallel sizes make. "
            "Change either.",
            flags.nodes, flags.layout.ranks()));
  }
}

// Nothing if the caller is no rank.
std::optional<int> read_greeting(Wire& wire) {
  try {
    Message greeting(wire.receive(5s).value_or(std::vector<std::byte>()));
    if (greeting.take<std::string>() == kGreeting) return greeting.take<int>();
  } catch (const Error& error) {
    log_debug("A caller of --master-port was no rank: {}", error.what());
  }
  return std::nullopt;
}

}  // namespace

Launch::Launch(const ParallelFlags& flags, std::vector<std::string> arguments)
    : flags_(flags), arguments_(std::move(arguments)) {
  check(layout());
  check_nodes(flags);
  const int ranks = layout().ranks();
  const int launched = flags.child || flags.nodes > 1 || ranks == 1 ? 1 : launched_processes();
  if (launched == 1) {
    const int each = ranks / flags.nodes;
    rank_ = flags.child.value_or(flags.node * each);
    on_host_ = {rank_ % each, each};
    return;
  }
  mpi_ = open_mpi_world();
  rank_ = mpi_->among_all().rank;
  on_host_ = mpi_->on_host();
  if (const int size = mpi_->among_all().size; size != ranks) {
    throw ConfigError(
        str("The launcher's MPI job has {} processes, and the parallel sizes make {} ranks. Start "
            "that many; with srun, add --mpi=pmix.",
            size, ranks));
  }
  // The launcher passes these on to all, and it is for rank 0 to finish its requests.
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, rank_ > 0 ? SIG_IGN : SIG_DFL);
}

int Launch::choose_gpu(int visible, std::string_view mask) const {
  if (mpi_ && visible == 1) return 0;  // The launcher has given each process its own.
  const int needed = ceil_div(on_host_.size, flags_.ranks_per_gpu);
  if (needed <= visible) return on_host_.rank / flags_.ranks_per_gpu;
  throw ConfigError(
      str("This host's {} ranks need {} GPUs, and it shows {}. Lower the parallel sizes, check "
          "{}, or spread the ranks with --nnodes.",
          on_host_.size, needed, visible, mask));
}

void Launch::join(const Fingerprint& fingerprint) {
  if (layout().ranks() == 1) return;
  std::vector<std::unique_ptr<Wire>> wires;
  if (mpi_) {
    if (rank_ > 0) wires.push_back(mpi_->wire_to(0));
    for (int other = 1; rank_ == 0 && other < layout().ranks(); ++other)
      wires.push_back(mpi_->wire_to(other));
  } else {
    if (!flags_.child) wires = start_children();
    if (rank_ == 0) await_nodes(wires);
    if (rank_ > 0) wires.push_back(wire_to_master());
    if (rank_ > 0 && flags_.node == 0) shared_memory_ = Descriptor(kInheritedMemory);
  }
  ranks_.emplace(layout(), rank_, std::move(wires));
  compare(fingerprint);
}

std::vector<std::unique_ptr<Wire>> Launch::start_children() {
  std::vector<std::unique_ptr<Wire>> wires;
  if (rank_ == 0) shared_memory_ = make_shared_memory(layout());
  for (int child = rank_ + 1; child < rank_ + on_host_.size; ++child) {
    std::vector<std::string> arguments = arguments_;
    arguments.push_back(str("--child-rank={}", child));
    if (rank_ > 0) {
      children_.start(arguments, {});
      continue;
    }
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      throw ConfigError(str("Cannot start another rank: {}. Raise the limit on open files.",
                            std::strerror(errno)));
    }
    const Descriptor theirs(ends[1]);
    wires.push_back(make_wire(Descriptor(ends[0])));
    children_.start(arguments, std::array{theirs.get(), shared_memory_.get()});
  }
  return wires;
}

void Launch::await_nodes(std::vector<std::unique_ptr<Wire>>& wires) const {
  if (flags_.nodes == 1) return;
  const Listener listener(flags_.master_address.value_or(kMasterAddress),
                          flags_.master_port.value_or(kMasterPort));
  int missing = layout().ranks() - on_host_.size;
  log_info("Waiting for {} ranks of other nodes, on port {}", missing, listener.port());
  wires.resize(layout().ranks() - 1);
  while (missing > 0) {
    std::unique_ptr<Wire> wire = listener.accept(kPatience);
    if (!wire) {
      throw ConfigError(
          str("{} ranks have not called for {} s. Start Plait on every node, each with "
              "its own --node-rank.",
              missing, kPatience.count()));
    }
    const std::optional<int> rank = read_greeting(*wire);
    if (!rank) continue;
    if (*rank < on_host_.size || *rank >= layout().ranks() || wires[*rank - 1]) {
      throw ConfigError(
          str("A node has called as rank {}, which is taken or beyond the last. Give "
              "all nodes the same sizes, and each its own --node-rank.",
              *rank));
    }
    wires[*rank - 1] = std::move(wire);
    --missing;
  }
}

std::unique_ptr<Wire> Launch::wire_to_master() const {
  if (flags_.node == 0) return make_wire(Descriptor(kInheritedWire));
  std::unique_ptr<Wire> wire = dial(flags_.master_address.value_or(kMasterAddress),
                                    flags_.master_port.value_or(kMasterPort), kPatience);
  wire->send(Message::of(kGreeting, rank_).bytes());
  return wire;
}

void Launch::compare(const Fingerprint& own) {
  Message values;
  for (const auto& [name, value] : own) values.put(value);
  std::vector<Message> all = ranks()->gather(std::move(values));
  std::string objection;
  for (size_t rank = 1; rank < all.size(); ++rank) {
    for (auto entry = own.begin(); entry != own.end() && objection.empty(); ++entry) {
      const auto theirs = all[rank].take<std::string>();
      if (theirs == entry->second) continue;
      objection =
          str("Ranks 0 and {} differ in {}: \"{}\" and \"{}\". Give all ranks the same "
              "files and flags.",
              rank, entry->first, entry->second, theirs);
    }
  }
  objection = ranks()->broadcast(Message::of(objection)).take<std::string>();
  if (!objection.empty()) throw ConfigError(objection);
}

std::unique_ptr<Transport> Launch::join_group(Axis axis) {
  if (mpi_) return mpi_->join_group(layout().members(axis, rank_).first);
  return join_shared_memory(shared_memory_, layout(), axis, rank_);
}

}  // namespace plait
