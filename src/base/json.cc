#include "base/json.h"

#include "base/error.h"
#include "base/file.h"
#include "base/format.h"

namespace plait {

Json parse_json(std::string_view text) {
  // Copying and printing a value recurse, so depth has to be bounded where values enter.
  static constexpr int kMaxDepth = 256;
  const auto bound_depth = [](int depth, Json::parse_event_t, Json&) {
    if (depth > kMaxDepth) throw Error(str("JSON is nested deeper than {} levels", kMaxDepth));
    return true;
  };
  try {
    return Json::parse(text, bound_depth);
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();  // "[json.exception.KIND] the message"
    throw Error(std::string(what.substr(what.find(' ') + 1)));
  }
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
