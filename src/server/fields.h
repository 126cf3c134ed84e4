// Reads a request's JSON, with an error that names the field for anything amiss.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"

namespace plait {

// Throws RequestError.
Json parse_body(std::string_view body);

// Compact and on one line. Bytes that are not UTF-8 become U+FFFD.
std::string json_text(const Json& value);

// Throws RequestError: "`path` must be `expected`, but is …".
[[noreturn]] void reject_value(const std::string& path, std::string_view expected,
                               const Json& value);

// A list of ids below `vocabulary`. Throws RequestError.
std::vector<int32_t> read_token_ids(const Json& value, const std::string& path, int vocabulary);

// A view of one object. A field that is null counts as absent. Every method throws RequestError
// for a value of the wrong type or out of range.
class Fields {
 public:
  // `path` is where the object stands in the request, such as "messages[2]".
  explicit Fields(const Json& object, std::string path = {});

  const Json* find(std::string_view name);
  const Json& required(std::string_view name);
  const Json* object(std::string_view name);
  const Json* list(std::string_view name);

  std::optional<bool> boolean(std::string_view name);
  std::optional<int> integer(std::string_view name, int min,
                             int max = std::numeric_limits<int>::max());
  // Any integer of 64 bits, signed or not.
  std::optional<uint64_t> bits(std::string_view name);
  std::optional<float> number(std::string_view name, double min, double max);
  std::optional<std::string> text(std::string_view name);
  std::string required_text(std::string_view name);
  std::optional<std::string> one_of(std::string_view name,
                                    std::span<const std::string_view> choices);
  std::optional<std::string> one_of(std::string_view name,
                                    std::initializer_list<std::string_view> choices) {
    return one_of(name, std::span(choices));
  }

  // Whether the field is there, even as null.
  bool mentions(std::string_view name) const;
  std::string path_of(std::string_view name) const;

  // Clients send fields meant for other servers, so those never read are accepted. Each name is
  // logged once in the life of the process.
  void log_unread() const;

 private:
  const Json& object_;
  std::string path_;
  std::vector<const Json*> read_;
};

}  // namespace plait
