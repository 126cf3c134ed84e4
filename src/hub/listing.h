// What the hub holds at one revision of a model.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "hub/hub.h"

namespace plait::hub {

struct RemoteFile {
  std::string path;
  uint64_t bytes = 0;
  // In hex: SHA-256 for a large file, else Git's SHA-1 of the blob. It is the blob's name in the
  // cache. Empty if the hub withholds it, as it does for a gated model.
  std::string digest;
};

struct Listing {
  std::string commit;
  std::vector<RemoteFile> files;
};

// Each request is made up to `tries` times. Throws as hub::get does.
Listing list_files(const std::string& model, const std::string& revision,
                   const HubSettings& settings, int tries);

bool is_commit(std::string_view revision);

}  // namespace plait::hub
