// Errors. Bad input throws, with its cause and cure; a broken invariant stops the process.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace plait {

// A failure that a user can understand from the message alone.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A flag, a model folder or the machine rules out starting.
class ConfigError : public Error {
 public:
  using Error::Error;
};

// One request is wrong. It fails, and no other is disturbed.
class RequestError : public Error {
 public:
  explicit RequestError(const std::string& message, std::string param = {})
      : Error(message), param_(std::move(param)) {}

  // The request field at fault, or empty.
  const std::string& param() const { return param_; }

 private:
  std::string param_;
};

// The accelerator or its driver failed.
class DeviceError : public Error {
 public:
  using Error::Error;
};

[[noreturn]] void check_failed(const char* condition, const char* file, int line,
                               std::string_view detail = {});

}  // namespace plait

// Asserts an invariant, in release builds too. An optional second argument explains it.
#define PLAIT_CHECK(condition, ...) \
  ((condition) ? void()             \
               : ::plait::check_failed(#condition, __FILE__, __LINE__ __VA_OPT__(, ) __VA_ARGS__))
