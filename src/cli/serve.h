// `plait serve`: the HTTP server.
#pragma once

#include "cli/running_model.h"
#include "server/access.h"
#include "server/http/server.h"

namespace plait {

struct ServeFlags {
  RequestFlags requests;
  http::ServerOptions http;
  Access access;
  std::string root_path;
  int shutdown_timeout_s = 25;  // Inside the 30 s that Kubernetes allows.
  bool log_stats = true;
};

// Serves until a signal comes, and returns the exit status.
int run_serve(const ModelFlags& model_flags, const ServeFlags& flags, Launch& launch);

}  // namespace plait
