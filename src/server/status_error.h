// A refusal whose HTTP status is not RequestError's 400.
#pragma once

#include <string>
#include <utility>

#include "base/error.h"

namespace plait {

class StatusError : public RequestError {
 public:
  StatusError(int status, const std::string& message, std::string param = {})
      : RequestError(message, std::move(param)), status_(status) {}

  int status() const { return status_; }

 private:
  int status_;
};

}  // namespace plait
