// The processes that mpirun or srun has started. MPI is in a module of its own (src/mpi), which is
// loaded only then.
#pragma once

#include <memory>

#include "ops/collectives.h"
#include "parallel/wire.h"

namespace plait {

// It must outlive all that it gives. Errors are std::runtime_error.
class MpiWorld {
 public:
  struct Place {
    int rank = 0;
    int size = 1;
  };

  virtual ~MpiWorld() = default;

  virtual Place among_all() const = 0;
  virtual Place on_host() const = 0;
  virtual std::unique_ptr<Wire> wire_to(int rank) = 0;
  // Every rank calls it. Those that give the same name form a group, over the host's memory.
  virtual std::unique_ptr<Transport> join_group(int name) = 0;
};

// Throws ConfigError if the module or its MPI library is missing.
std::unique_ptr<MpiWorld> open_mpi_world();

}  // namespace plait

// The module's entry.
extern "C" plait::MpiWorld* plait_make_mpi_world();
