// Download progress on standard error.
#pragma once

#include "hub/hub.h"

namespace plait {

// For resolve_model. A terminal gets one line that is redrawn; a log gets a line now and then.
ProgressCallback download_progress_bar();

}  // namespace plait
