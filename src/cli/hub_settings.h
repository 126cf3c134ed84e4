// The environment variables that Hugging Face's own tools obey.
#pragma once

#include "hub/hub.h"

namespace plait {

// HF_HOME, HF_HUB_CACHE, HF_TOKEN or the token file, HF_ENDPOINT, HF_HUB_OFFLINE, time-outs, and
// the usual proxy and certificate variables. Throws ConfigError for a malformed value.
HubSettings hub_settings_from_environment();

}  // namespace plait
