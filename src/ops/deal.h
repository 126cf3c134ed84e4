// How the entries of a sharded cache lie across the ranks of a context-parallel group: runs of them
// are dealt round-robin. A round never crosses a page, so every rank has an equal share of each.
#pragma once

#include "base/portable.h"

namespace plait {

struct Deal {
  int part_bits = 0;  // There are 2 to this power ranks,
  int run_bits = 0;   // and as many entries in a run.
  int part = 0;

  PLAIT_HOST_DEVICE int parts() const { return 1 << part_bits; }
  PLAIT_HOST_DEVICE int run() const { return 1 << run_bits; }
  PLAIT_HOST_DEVICE int round() const { return parts() * run(); }

  PLAIT_HOST_DEVICE bool owns(int entry) const {
    return (entry >> run_bits & (parts() - 1)) == part;
  }
  // An entry's number among its owner's, and back.
  PLAIT_HOST_DEVICE int local(int entry) const {
    return entry >> (run_bits + part_bits) << run_bits | (entry & (run() - 1));
  }
  PLAIT_HOST_DEVICE int global(int own) const {
    return (own >> run_bits << part_bits | part) << run_bits | (own & (run() - 1));
  }
  // How many of the first `entries` this rank owns.
  PLAIT_HOST_DEVICE int count(int entries) const {
    const int rest = (entries & (round() - 1)) - part * run();
    return (entries >> (run_bits + part_bits) << run_bits) +
           (rest < 0 ? 0 : (rest < run() ? rest : run()));
  }
};

}  // namespace plait
