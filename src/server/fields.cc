#include "server/fields.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <set>

#include "base/error.h"
#include "base/format.h"
#include "base/json.h"
#include "base/log.h"

namespace plait {
namespace {

// A value or a name from a request, short enough for a message.
std::string excerpt(const Json& value) {
  constexpr size_t kMaxBytes = 60;
  const std::string text = json_text(value);
  return text.size() <= kMaxBytes ? text : text.substr(0, kMaxBytes) + "...";
}

// Some clients write 16 as 16.0.
bool is_integer_in(const Json& value, int min, int max) {
  if (!value.is_number()) return false;
  const double number = value.get<double>();
  return number == std::floor(number) && number >= min && number <= max;
}

}  // namespace

Json parse_body(std::string_view body) {
  try {
    return parse_json(body);
  } catch (const Error& error) {
    throw RequestError(str("The request's body is not valid JSON: {:.300}", error.what()));
  }
}

std::string json_text(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

void reject_value(const std::string& path, std::string_view expected, const Json& value) {
  const std::string subject = path.empty() ? "The request's body" : str("`{}`", path);
  throw RequestError(str("{} must be {}, but is {}.", subject, expected, excerpt(value)), path);
}

std::vector<int32_t> read_token_ids(const Json& value, const std::string& path, int vocabulary) {
  if (!value.is_array()) reject_value(path, "a list of token ids", value);
  std::vector<int32_t> ids;
  ids.reserve(value.size());
  for (const Json& id : value) {
    if (!is_integer_in(id, 0, vocabulary - 1)) {
      throw RequestError(str("`{}` holds {}, but this model's token ids run from 0 to {}.", path,
                             excerpt(id), vocabulary - 1),
                         path);
    }
    ids.push_back(id.get<int32_t>());
  }
  return ids;
}

Fields::Fields(const Json& object, std::string path) : object_(object), path_(std::move(path)) {
  if (!object.is_object()) reject_value(path_, "a JSON object", object);
}

const Json* Fields::find(std::string_view name) {
  const auto found = object_.find(name);
  if (found == object_.end() || found->is_null()) return nullptr;
  return read_.emplace_back(&*found);
}

const Json& Fields::required(std::string_view name) {
  const Json* value = find(name);
  if (!value) throw RequestError(str("`{}` is required.", path_of(name)), path_of(name));
  return *value;
}

const Json* Fields::object(std::string_view name) {
  const Json* value = find(name);
  if (value && !value->is_object()) reject_value(path_of(name), "a JSON object", *value);
  return value;
}

const Json* Fields::list(std::string_view name) {
  const Json* value = find(name);
  if (value && !value->is_array()) reject_value(path_of(name), "a list", *value);
  return value;
}

std::optional<bool> Fields::boolean(std::string_view name) {
  const Json* value = find(name);
  if (!value) return std::nullopt;
  if (!value->is_boolean()) reject_value(path_of(name), "true or false", *value);
  return value->get<bool>();
}

std::optional<int> Fields::integer(std::string_view name, int min, int max) {
  const Json* value = find(name);
  if (!value) return std::nullopt;
  if (!is_integer_in(*value, min, max)) {
    reject_value(path_of(name), str("an integer from {} to {}", min, max), *value);
  }
  return value->get<int>();
}

std::optional<uint64_t> Fields::bits(std::string_view name) {
  const Json* value = find(name);
  if (!value) return std::nullopt;
  if (!value->is_number_integer()) reject_value(path_of(name), "an integer of 64 bits", *value);
  return value->get<uint64_t>();
}

std::optional<float> Fields::number(std::string_view name, double min, double max) {
  const Json* value = find(name);
  if (!value) return std::nullopt;
  if (!value->is_number() || value->get<double>() < min || value->get<double>() > max) {
    reject_value(path_of(name), str("a number from {} to {}", min, max), *value);
  }
  return value->get<float>();
}

std::optional<std::string> Fields::text(std::string_view name) {
  const Json* value = find(name);
  if (!value) return std::nullopt;
  if (!value->is_string()) reject_value(path_of(name), "a string", *value);
  return value->get<std::string>();
}

std::string Fields::required_text(std::string_view name) {
  required(name);
  return *text(name);
}

std::optional<std::string> Fields::one_of(std::string_view name,
                                          std::span<const std::string_view> choices) {
  std::optional<std::string> value = text(name);
  if (!value || std::ranges::count(choices, *value) > 0) return value;
  std::string expected;
  for (const std::string_view choice : choices) {
    expected.append(expected.empty() ? "one of " : ", ").append(choice);
  }
  reject_value(path_of(name), expected, *find(name));
}

bool Fields::mentions(std::string_view name) const { return object_.contains(name); }

std::string Fields::path_of(std::string_view name) const {
  return path_.empty() ? std::string(name) : str("{}.{}", path_, name);
}

void Fields::log_unread() const {
  constexpr size_t kMaxNames = 256;
  static std::mutex mutex;
  static std::set<std::string> logged;
  for (const auto& [name, value] : object_.get_ref<const Json::object_t&>()) {
    if (value.is_null() || std::ranges::count(read_, &value) > 0) continue;
    const std::string shown = excerpt(path_of(name));
    const std::lock_guard lock(mutex);
    if (logged.size() < kMaxNames && logged.insert(shown).second) {
      log_warning("A request has the unknown field {}, which has no effect.", shown);
    }
  }
}

}  // namespace plait
