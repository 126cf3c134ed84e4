#include "cli/flag_forms.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <ranges>

#include "base/error.h"
#include "base/file.h"
#include "base/format.h"
#include "base/json.h"
#include "base/path.h"
#include "cli/vllm_flags.h"

namespace plait {
namespace {

using Arguments = std::vector<std::string>;

std::string flag_of(const std::string& argument) {
  return argument.starts_with("--") ? argument.substr(0, argument.find_first_of("=.")) : "";
}

std::string spell_out(std::string argument) {
  static constexpr std::array<std::array<std::string_view, 2>, 9> kShortForms{{
      {"-sc", "--speculative-config"},
      {"-tp", "--tensor-parallel-size"},
      {"-dp", "--data-parallel-size"},
      {"-pp", "--pipeline-parallel-size"},
      {"-dcp", "--decode-context-parallel-size"},
      {"-n", "--nnodes"},
      {"-r", "--node-rank"},
      {"-cc", "--compilation-config"},
      {"-q", "--quantization"},
  }};
  const std::string head = argument.substr(0, argument.find_first_of("=."));
  for (const auto& [short_form, long_form] : kShortForms) {
    if (head == short_form) return std::string(long_form) + argument.substr(head.size());
  }
  if (argument.starts_with("-O"))
    return "--optimization-level" + (argument == "-O" ? "" : "=" + argument.substr(2));
  std::replace(argument.data(), argument.data() + flag_of(argument).size(), '_', '-');
  return argument;
}

// Removes the flag at `at` with its value, and returns that.
std::string take_value(Arguments& arguments, Arguments::iterator& at) {
  const size_t equals = at->find('=');
  if (equals == std::string::npos && at + 1 == arguments.end())
    throw ConfigError(str("{} needs a value.", *at));
  std::string value = equals == std::string::npos ? at[1] : at->substr(equals + 1);
  at = arguments.erase(at, at + (equals == std::string::npos ? 2 : 1));
  return value;
}

Json scalar_of(const std::string& text) {
  try {
    return parse_json(text);
  } catch (const Error&) {
    const std::optional<int> size = parse_size(text);
    return size ? Json(*size) : Json(text);
  }
}

// Aliases can make a circle, or double a value at each level.
Json json_of(const YAML::Node& node, int& values, int depth = 0) {
  constexpr int kMaxDepth = 32;
  constexpr int kMaxValues = 10'000;
  if (depth == kMaxDepth || ++values > kMaxValues) {
    throw ConfigError(
        str("A setting of --config has more than {} levels or {} values. Check its aliases.",
            kMaxDepth, kMaxValues));
  }
  if (node.IsNull()) return nullptr;
  if (bool flag = false; node.IsScalar()) {
    if (node.Tag() == "!") return node.Scalar();  // It was quoted.
    return node.Scalar().size() > 3 && YAML::convert<bool>::decode(node, flag)
               ? Json(flag)
               : scalar_of(node.Scalar());
  }
  Json json = node.IsMap() ? Json::object() : Json::array();
  for (const auto& entry : node) {
    if (node.IsMap()) {
      json[entry.first.Scalar()] = json_of(entry.second, values, depth + 1);
    } else {
      json.push_back(json_of(entry, values, depth + 1));
    }
  }
  return json;
}

void add_setting(const std::string& flag, const YAML::Node& node, Arguments& arguments) {
  int values = 0;
  const Json value = json_of(node, values);
  if (value.is_boolean()) {
    arguments.push_back(value == true ? flag : "--no-" + flag.substr(2));
  } else if (value.is_object() || (value.is_array() && flag == "--allowed-origins")) {
    arguments.push_back(flag + "=" + value.dump());
  } else if (node.IsSequence()) {
    arguments.push_back(flag);
    for (const auto& item : node) arguments.push_back(item.Scalar());
  } else if (node.IsScalar()) {
    arguments.push_back(flag + "=" + node.Scalar());
  }
}

void expand_config(Arguments& arguments) {
  auto at = std::ranges::find(arguments, "--config", flag_of);
  if (at == arguments.end()) return;
  const std::string path = take_value(arguments, at);
  const Arguments given = arguments;
  try {
    const YAML::Node root = YAML::Load(read_file(expand_home(path)));
    if (root.IsNull()) return;  // Every line is blank or a comment.
    if (!root.IsMap()) throw ConfigError(str("{} must map flags' names to their values.", path));
    for (const auto& entry : root) {
      const std::string flag = spell_out("--" + entry.first.Scalar());
      const bool overridden = std::ranges::any_of(given, [&](const std::string& argument) {
        const std::string name = argument.substr(0, argument.find('='));
        return name == flag || name == "--no-" + flag.substr(2);
      });
      if (!overridden) add_setting(flag, entry.second, arguments);
    }
  } catch (const YAML::Exception& error) {
    throw ConfigError(str("{} is not valid YAML: {}.", path, error.what()));
  }
}

void set_dotted(Json& object, std::string keys, const std::string& text) {
  const bool list = keys.ends_with('+');
  if (list) keys.pop_back();
  Json* target = &object;
  for (const auto key : std::views::split(keys, '.')) {
    if (!target->is_object()) *target = Json::object();
    target = &(*target)[std::string(key.begin(), key.end())];
  }
  if (!list) {
    *target = scalar_of(text);
    return;
  }
  if (!target->is_array()) *target = Json::array();
  for (const auto item : std::views::split(text, ','))
    target->push_back(std::string(item.begin(), item.end()));
}

// Dotted keys add to any JSON that their flag was given whole.
void merge_dotted(Arguments& arguments) {
  std::map<std::string, Json> objects;
  for (auto at = arguments.begin(); at != arguments.end();) {
    const std::string flag = flag_of(*at);
    if (flag.empty() || (*at)[flag.size()] != '.') {
      ++at;
      continue;
    }
    const std::string keys = at->substr(0, at->find('=')).substr(flag.size() + 1);
    set_dotted(objects[flag], keys, take_value(arguments, at));
  }
  for (const auto& [flag, keys] : objects) {
    auto whole = std::ranges::find(arguments, flag, flag_of);
    Json merged =
        whole == arguments.end() ? Json::object() : scalar_of(take_value(arguments, whole));
    if (!merged.is_object())
      throw ConfigError(str("{} has dotted keys, so its value must be a JSON object.", flag));
    merged.update(keys, true);
    arguments.push_back(flag + "=" + merged.dump());
  }
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      diagonal = std::exchange(
          row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)}));
    }
  }
  return row.back();
}

}  // namespace

std::vector<std::string> to_plain_flags(const std::vector<std::string>& arguments) {
  Arguments plain(arguments.size());
  std::ranges::transform(arguments, plain.begin(), spell_out);
  expand_config(plain);
  merge_dotted(plain);
  return plain;
}

Json parse_object_flag(std::string_view flag, const std::string& text) {
  try {
    Json value = parse_json(text);
    if (!value.is_object()) throw Error(str("this is a {}", value.type_name()));
    return value;
  } catch (const Error& error) {
    throw ConfigError(
        str(R"({} takes a JSON object such as '{{"key": 1}}': {}.)", flag, error.what()));
  }
}

std::string nearest_name(std::string_view misspelt, const std::vector<std::string>& names) {
  const auto distance = [&](const std::string& name) { return edit_distance(misspelt, name); };
  const auto nearest = std::ranges::min_element(names, {}, distance);
  return nearest != names.end() && 3 * distance(*nearest) <= misspelt.size() ? *nearest : "";
}

}  // namespace plait
