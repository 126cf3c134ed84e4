// Fetches one file's bytes into the cache.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <string>

#include "hub/hub.h"
#include "hub/listing.h"
#include "hub/model_cache.h"

namespace plait::hub {

struct BlobJob {
  std::string url;
  RemoteFile file;
  std::atomic<uint64_t> done_bytes = 0;  // For another thread to watch.
};

// The bytes gather in DIGEST.incomplete, which a later call carries on. The blob gets its own name
// only once its digest is right. Throws as hub::get does, and Error once `stop` is set.
void fetch_blob(BlobJob& job, const ModelCache& cache, const HubSettings& settings,
                const std::atomic<bool>& stop);

// How much of the file an earlier download left.
uint64_t resumable_bytes(const RemoteFile& file, const ModelCache& cache);

}  // namespace plait::hub
