#include "base/json.h"

#include "base/error.h"
#include "base/file.h"
#include "base/format.h"

namespace plait {
namespace {

// Copying and printing a value recurse, so depth has to be bounded where values enter. The parser's
// own hook for this makes it several times slower.
void bound_depth(std::string_view text) {
  constexpr int kMaxDepth = 256;
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') in_string = !in_string;
    if (in_string) {
      if (c == '\\') ++i;
      continue;
    }
    if (c == ']' || c == '}') --depth;
    if (c == '[' || c == '{') ++depth;
    if (depth > kMaxDepth) throw Error(str("JSON is nested deeper than {} levels", kMaxDepth));
  }
}

}  // namespace

Json parse_json(std::string_view text) {
  bound_depth(text);
  try {
    return Json::parse(text);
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
