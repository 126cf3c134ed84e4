// How this process comes to be a rank. The plain command starts the other ranks of its host; mpirun
// or srun starts them all; and with --nnodes, one command on each node starts that node's.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/descriptor.h"
#include "cli/children.h"
#include "parallel/mpi_world.h"
#include "parallel/ranks.h"

namespace plait {

struct ParallelFlags {
  Layout layout;
  int nodes = 1;
  int node = 0;
  std::optional<std::string> master_address;
  std::optional<int> master_port;
  bool headless = false;
  int ranks_per_gpu = 1;
  std::optional<int> child;  // The rank of a process that Plait has started.
};

// What all ranks must agree on: names for people, and values.
using Fingerprint = std::vector<std::pair<std::string, std::string>>;

// All its methods throw ConfigError.
class Launch {
 public:
  // `arguments` are the program's, for the ranks that it starts.
  Launch(const ParallelFlags& flags, std::vector<std::string> arguments);

  const Layout& layout() const { return flags_.layout; }
  int rank() const { return rank_; }
  MpiWorld::Place on_host() const { return on_host_; }
  // Whether ranks were started apart, and so may have been given different flags or files.
  bool started_apart() const { return mpi_ != nullptr || flags_.nodes > 1; }
  // Which of so many visible GPUs is this rank's. `mask` is the variable that hides some.
  int choose_gpu(int visible, std::string_view mask) const;

  // Starts whatever ranks this process has to, waits for all, and refuses any that differ.
  void join(const Fingerprint& fingerprint);
  // Null before that, and with one rank.
  Ranks* ranks() { return ranks_ ? &*ranks_ : nullptr; }
  // Over the host's memory. All call it together.
  std::unique_ptr<Transport> join_group(Axis axis);

 private:
  std::vector<std::unique_ptr<Wire>> start_children();
  void await_nodes(std::vector<std::unique_ptr<Wire>>& wires) const;
  std::unique_ptr<Wire> wire_to_master() const;
  void compare(const Fingerprint& own);

  ParallelFlags flags_;
  std::vector<std::string> arguments_;
  int rank_ = 0;
  MpiWorld::Place on_host_;
  std::unique_ptr<MpiWorld> mpi_;
  Descriptor shared_memory_;
  Children children_;
  std::optional<Ranks> ranks_;  // Last, since its end is what dismisses the children.
};

}  // namespace plait
