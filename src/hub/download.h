// Brings files of one commit into its snapshot, several at a time.
#pragma once

#include <string>

#include "hub/hub.h"
#include "hub/listing.h"
#include "hub/model_cache.h"

namespace plait::hub {

// Fetches only what the cache lacks. Throws as hub::get does, and filesystem_error.
void download(const std::string& model, const Listing& listing, const Paths& wanted,
              const ModelCache& cache, const HubSettings& settings,
              const ProgressCallback& on_progress);

}  // namespace plait::hub
