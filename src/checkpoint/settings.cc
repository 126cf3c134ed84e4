#include "checkpoint/settings.h"

#include <algorithm>
#include <climits>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/format.h"
#include "base/json.h"

namespace plait {

struct Settings::Document {
  std::string path;
  Json root;
  std::vector<std::string> overridden;
  std::set<std::string> read;
};

namespace {

Json parse_overrides(std::string_view text) {
  constexpr std::string_view kCure =
      R"(Pass an object such as '{"max_position_embeddings":8192}'.)";
  Json overrides;
  try {
    overrides = parse_json(text);
  } catch (const Error& error) {
    throw ConfigError(str("--hf-overrides is not valid JSON: {}. {}", error.what(), kCure));
  }
  if (!overrides.is_object()) throw ConfigError(str("--hf-overrides is not an object. {}", kCure));
  return overrides;
}

void collect_leaves(const Json& object, const std::string& prefix, std::vector<std::string>& out) {
  for (auto item = object.begin(); item != object.end(); ++item) {
    if (item->is_object()) {
      collect_leaves(*item, prefix + item.key() + ".", out);
    } else if (!item->is_null()) {
      out.push_back(prefix + item.key());
    }
  }
}

std::string describe(const Json* value) {
  constexpr size_t kMaxCharacters = 80;
  if (value == nullptr) return "missing";
  const std::string text = value->dump(-1, ' ', /*ensure_ascii=*/true);
  return text.size() <= kMaxCharacters ? text : text.substr(0, kMaxCharacters) + "...";
}

bool in_range(const Json* value, double min, double max) {
  return value != nullptr && value->is_number() && value->get<double>() >= min &&
         value->get<double>() <= max;
}

}  // namespace

Settings::Settings(std::shared_ptr<Document> document, const Json* object, std::string prefix)
    : document_(std::move(document)), object_(object), prefix_(std::move(prefix)) {}

Settings Settings::read(const std::string& path, std::string_view overrides) {
  const auto document = std::make_shared<Document>();
  document->path = path;
  document->root = read_json_file(path);
  if (!document->root.is_object()) {
    throw ConfigError(str("{} is not a JSON object. Repair it or download it again.", path));
  }
  if (!overrides.empty()) {
    const Json patch = parse_overrides(overrides);
    collect_leaves(patch, "", document->overridden);
    document->root.merge_patch(patch);
    document->path += " with --hf-overrides";
  }
  return {document, &document->root, ""};
}

const Json* Settings::find(std::string_view key) const {
  document_->read.insert(prefix_ + std::string(key));
  if (object_ == nullptr) return nullptr;
  const auto found = object_->find(std::string(key));
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

bool Settings::has(std::string_view key) const { return find(key) != nullptr; }

Settings Settings::child(std::string_view key) const {
  const Json* value = find(key);
  if (value != nullptr && !value->is_object()) refuse(key, "Set it to an object.");
  return {document_, value, str("{}{}.", prefix_, key)};
}

std::vector<Settings> Settings::children(std::string_view key) const {
  std::vector<Settings> children;
  for (const Json* item : list(key)) {
    if (!item->is_object()) refuse(key, "Set it to a list of objects.");
    children.push_back({document_, item, str("{}{}.", prefix_, key)});
  }
  return children;
}

std::vector<std::string> Settings::keys() const {
  std::vector<std::string> keys;
  if (object_ == nullptr) return keys;
  for (auto item = object_->begin(); item != object_->end(); ++item) {
    if (!item->is_null()) keys.push_back(item.key());
  }
  return keys;
}

int Settings::integer(std::string_view key, int min, int max, std::optional<int> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  if (!in_range(value, min, max) || value->get<int>() != value->get<double>()) {
    refuse(key, str("Set it to a whole number from {} to {}.", min, max));
  }
  return value->get<int>();
}

double Settings::number(std::string_view key, double min, double max,
                        std::optional<double> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  if (!in_range(value, min, max)) refuse(key, str("Set it to a number from {} to {}.", min, max));
  return value->get<double>();
}

bool Settings::flag(std::string_view key, bool fallback) const {
  const Json* value = find(key);
  if (value == nullptr) return fallback;
  if (!value->is_boolean()) refuse(key, "Set it to true or false.");
  return value->get<bool>();
}

std::string Settings::text(std::string_view key, std::optional<std::string_view> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return std::string(*fallback);
  if (value == nullptr || !value->is_string()) refuse(key, "Set it to a string.");
  return value->get<std::string>();
}

std::vector<const Json*> Settings::list(std::string_view key) const {
  const Json* value = find(key);
  if (value == nullptr) return {};
  if (!value->is_array()) return {value};
  std::vector<const Json*> items;
  for (const Json& item : *value) items.push_back(&item);
  return items;
}

std::vector<int> Settings::naturals(std::string_view key) const {
  std::vector<int> values;
  for (const Json* item : list(key)) {
    if (!item->is_number_integer() || !in_range(item, 0, INT_MAX)) {
      refuse(key, "Set it to a list of whole numbers, none negative.");
    }
    values.push_back(item->get<int>());
  }
  return values;
}

std::vector<std::string> Settings::texts(std::string_view key) const {
  std::vector<std::string> values;
  for (const Json* item : list(key)) {
    if (!item->is_string()) refuse(key, "Set it to a list of strings.");
    values.push_back(item->get<std::string>());
  }
  return values;
}

bool Settings::is(std::string_view key, std::initializer_list<std::string_view> values) const {
  const Json* value = find(key);
  return value != nullptr && std::ranges::any_of(values, [&](std::string_view text) {
           return *value == parse_json(text);
         });
}

bool Settings::is_blank(std::string_view key) const {
  return !has(key) || is(key, {"false", "{}", "[]", R"("")"});
}

void Settings::expect(std::string_view key, std::initializer_list<std::string_view> allowed) const {
  if (!has(key) || is(key, allowed)) return;
  std::string choices;
  for (const std::string_view choice : allowed) {
    choices += str("{}{}", choices.empty() ? "" : " or ", choice);
  }
  refuse(key, str("Plait supports only {}. Use a checkpoint with that setting.", choices));
}

void Settings::ignore(std::initializer_list<std::string_view> keys) const {
  for (const std::string_view key : keys) find(key);
}

void Settings::ignore_all() const {
  if (object_ == nullptr) return;
  std::vector<std::string> leaves;
  collect_leaves(*object_, prefix_, leaves);
  document_->read.insert(leaves.begin(), leaves.end());
}

std::vector<std::string> Settings::unread_keys() const {
  std::vector<std::string> unread;
  for (const std::string& key : keys()) {
    if (!document_->read.contains(prefix_ + key)) unread.push_back(prefix_ + key);
  }
  return unread;
}

void Settings::refuse_unread_keys() const {
  const std::vector<std::string> unread = unread_keys();
  if (unread.empty()) return;
  refuse(std::string_view(unread.front()).substr(prefix_.size()),
         "Plait does not know this setting, and ignoring it could give wrong results. Remove it if "
         "the model does not need it.");
}

void Settings::refuse_unread_overrides() const {
  for (const std::string& key : document_->overridden) {
    if (document_->read.contains(key)) continue;
    throw ConfigError(str("--hf-overrides sets {}, which this model does not read. {}", key,
                          document_->root.contains("text_config") && !key.starts_with("text_config")
                              ? "Its language model's settings go inside text_config."
                              : "Check the spelling, or remove it."));
  }
}

void Settings::refuse(std::string_view key, std::string_view explanation) const {
  throw ConfigError(
      str("{}: {}{} is {}. {}", document_->path, prefix_, key, describe(find(key)), explanation));
}

}  // namespace plait
