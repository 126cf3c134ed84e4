// Who may use the server: API keys, and CORS.
#pragma once

#include <string>
#include <vector>

#include "server/http/message.h"

namespace plait {

struct Access {
  std::vector<std::string> api_keys;  // None: anyone.
  std::vector<std::string> allowed_origins = {"*"};

  // A key may come as a bearer token, as x-api-key, or as the password that a browser asks for.
  bool admits(const http::Request& request) const;
  // Adds what lets a page from another origin read the response, if it is allowed to.
  void add_cors_headers(const http::Request& request, http::Response& response) const;
};

}  // namespace plait
