// Who holds which blocks of the arena: running sequences, and the prefix cache. It deals in ids and
// touches no memory.
//
// The whole pages of a prompt belong to the tree from the moment that its sequence is admitted. A
// page depends only on the tokens up to its end, so a prompt that has to compute one again, for
// want of a snapshot, writes the same bits to the same block. Generated rows use other arithmetic,
// and are never shared.
#pragma once

#include <climits>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cache/resume_points.h"

namespace plait {

struct CacheOptions {
  int blocks = 0;
  int host_blocks = 0;
  int most_kept_blocks = INT_MAX;  // On the device, beside those of running sequences.
  bool keeps = true;               // Otherwise a scope is forgotten with its last claim.
};

// What a sequence holds while it runs.
struct Lease {
  struct Pin {
    PrefixNode* node;
    uint64_t step;  // That reads or writes its snapshot.
  };

  std::vector<BlockId> state_blocks;
  std::vector<BlockId> pages;    // Those of its claim, then its own.
  int passed_pages = 0;          // Of the claim: taken from the cache, or computed.
  PrefixNode* source = nullptr;  // Where it resumes, until its first step is planned.
  std::deque<Pin> snapshots;
  uint64_t ticket = 0;  // For what comes back from the host.
};

struct Match {
  int pages = 0;
  bool grows = false;  // Another prompt is computing more of it, or does so in this very step.
};

struct NewSnapshot {
  int position = 0;
  std::span<const BlockId> blocks;
};

enum class Room : uint8_t {
  kNow,
  kSoon,  // Once a transfer has landed.
  kNone,  // Not until some sequence lets go.
};

class Cache {
 public:
  Cache(const CacheOptions& options, int state_blocks);

  // Enters a prompt. Snapshots are then taken near its end and its `boundaries`, and where it parts
  // from other prompts, by whichever sequence computes those pages.
  Claim claim(const std::string& scope, std::span<const int32_t> prompt,
              std::span<const int> boundaries);
  void drop(const Claim& claim);
  // Later prompts find nothing of earlier ones.
  void forget();

  // Returns the number of the step that is now being planned.
  uint64_t begin_step() { return ++step_; }

  // How much of a sequence of `pages` pages need not be computed, up to `most_pages`.
  Match match(const Claim& claim, int most_pages, int pages) const;
  // Fills `lease` if there is room now, with `margin` blocks to spare.
  Room lease(const Claim& claim, int hit_pages, int pages, int margin, Lease& lease);
  bool has_arrived(const Lease& lease) const {
    return store_.landed(Tier::kDevice) >= lease.ticket;
  }
  // This step computes the prompt up to `end`. Adds the copies to make first, and returns the
  // snapshots to write, none of them before position `earliest`; or changes nothing and returns
  // nothing, if room for them is on its way.
  std::optional<std::vector<NewSnapshot>> advance(const Claim& claim, Lease& lease, int earliest,
                                                  int end, int margin,
                                                  std::vector<BlockCopy>& copies);
  // Where it would take snapshots as things stand, after `start` and up to `end`.
  std::vector<int> wanted_snapshots(const Claim& claim, int start, int end) const;
  Room add_page(Lease& lease);
  void retire(Lease& lease, uint64_t step);
  // No step in flight may touch it.
  void release(const Claim& claim, Lease& lease);

  // Evicts ahead of need.
  void tidy();
  std::span<const BlockCopy> start_transfer(Tier to) { return store_.start_transfer(to); }
  void finish_transfer(Tier to);
  bool still() const { return store_.still(); }

  // Whether retiring a step will unpin something.
  bool pins_snapshots() const { return pinned_snapshots_ > 0; }
  int used_blocks() const { return options_.blocks - store_.unpinned(); }
  // What only the prefix cache holds.
  int kept_blocks(Tier tier) const;

  // Stops the process unless every block is free or has one owner, and every count is true.
  void audit(std::span<const std::pair<const Claim*, const Lease*>> leases) const;

 private:
  Room make_room(int blocks);
  bool wants_snapshot(const PrefixNode& node) const;
  void pin_snapshot(PrefixNode& node);
  void unpin_snapshot(PrefixNode& node);
  void unpin_pages(const Claim& claim);

  const CacheOptions options_;
  const int state_blocks_;
  BlockStore store_;
  PrefixTree tree_;
  ResumePoints points_;
  uint64_t step_ = 0;
  int pinned_snapshots_ = 0;
};

}  // namespace plait
