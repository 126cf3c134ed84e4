// The callbacks of unfinished requests. They are kept apart from the step loop, so that they can be
// told when it is stuck.
#pragma once

#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "engine/request.h"

namespace plait {

// Any thread may call any method.
class Outlets {
 public:
  // What to call in place of `callback`. It does nothing once the request has ended.
  OutputCallback open(RequestId id, OutputCallback callback);
  // Ends each request with kError, but for one whose callback is running.
  void fail_all(std::string_view error);

  int count() const;

 private:
  struct Outlet {
    RequestId id = 0;
    OutputCallback callback;
    std::mutex mutex;
  };

  void send(Outlet& outlet, const Output& output);

  mutable std::mutex mutex_;
  std::unordered_map<RequestId, std::shared_ptr<Outlet>> open_;
};

}  // namespace plait
