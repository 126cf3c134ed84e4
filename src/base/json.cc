#include "base/json.h"

#include <simdjson.h>

#include "base/error.h"
#include "base/file.h"
#include "base/format.h"

namespace plait {
namespace {

// Copying and printing a value recurse, so depth has to be bounded where values enter.
constexpr int kMaxDepth = 256;

[[noreturn]] void refuse_depth() {
  throw Error(str("JSON is nested deeper than {} levels", kMaxDepth));
}

Json convert(simdjson::dom::element element, int depth) {
  if (depth == kMaxDepth) refuse_depth();
  using Type = simdjson::dom::element_type;
  switch (element.type()) {
    case Type::ARRAY: {
      const simdjson::dom::array given(element);
      Json::array_t items;
      items.reserve(given.size());
      for (const auto item : given) items.push_back(convert(item, depth + 1));
      return items;
    }
    case Type::OBJECT: {
      Json object = Json::object();
      for (const auto [key, value] : simdjson::dom::object(element)) {
        object[std::string(key)] = convert(value, depth + 1);
      }
      return object;
    }
    case Type::STRING:
      return std::string_view(element);
    case Type::INT64:
      return element.is_uint64() ? Json(uint64_t(element)) : Json(int64_t(element));
    case Type::UINT64:
      return uint64_t(element);
    case Type::DOUBLE:
      return double(element);
    case Type::BOOL:
      return bool(element);
    default:
      return nullptr;
  }
}

// This parser is ten times slower, but says where a mistake is, and takes numbers of any size.
Json parse_carefully(std::string_view text) {
  const auto bound_depth = [](int depth, Json::parse_event_t, Json&) {
    if (depth >= kMaxDepth) refuse_depth();
    return true;
  };
  try {
    return Json::parse(text, bound_depth);
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();  // "[json.exception.KIND] the message"
    throw Error(std::string(what.substr(what.find(' ') + 1)));
  }
}

}  // namespace

Json parse_json(std::string_view text) {
  simdjson::dom::parser parser;
  simdjson::dom::element root;
  if (parser.parse(text.data(), text.size()).get(root) != simdjson::SUCCESS)
    return parse_carefully(text);
  return convert(root, 0);
}

Json read_json_file(const std::filesystem::path& path) {
  const std::string text = read_file(path);
  try {
    return parse_json(text);
  } catch (const Error& error) {
    throw ConfigError(str("{} is not valid JSON: {}. Repair it or download it again.",
                          path.string(), error.what()));
  }
}

}  // namespace plait
