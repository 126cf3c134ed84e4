// Every route of the server.
#pragma once

#include <atomic>
#include <string_view>

#include "server/http/message.h"
#include "server/served_model.h"

namespace plait {

class Api : public http::Service {
 public:
  explicit Api(const ServedModel& model) : model_(model) {}

  // From now on every request, the health check among them, gets 503. Those under way go on.
  void stop_accepting() { accepting_ = false; }

  http::Response handle(const http::Request& request) override;
  http::Response failure(int status, std::string_view message) override;

 private:
  http::Response route(const http::Request& request);

  const ServedModel& model_;
  std::atomic<bool> accepting_ = true;
};

}  // namespace plait
