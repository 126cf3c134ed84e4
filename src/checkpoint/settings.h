// Typed, checked access to a JSON settings file. Every error names the file and the key.
#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"

namespace plait {

// One object of the file. A null value counts as absent. A getter throws ConfigError for a value of
// the wrong kind, and for an absent one that has no fallback.
class Settings {
 public:
  // `overrides` is empty, or a JSON object that is merged over the file's.
  static Settings read(const std::string& path, std::string_view overrides = {});

  bool has(std::string_view key) const;
  // An absent object reads as an empty one.
  Settings child(std::string_view key) const;
  // A list of objects. An absent one is empty, and a single object is a list of one.
  std::vector<Settings> children(std::string_view key) const;
  std::vector<std::string> keys() const;

  int integer(std::string_view key, int min, int max, std::optional<int> fallback = {}) const;
  double number(std::string_view key, double min, double max,
                std::optional<double> fallback = {}) const;
  bool flag(std::string_view key, bool fallback) const;
  std::string text(std::string_view key, std::optional<std::string_view> fallback = {}) const;
  // An absent list is empty, and a single value is a list of one.
  std::vector<int> naturals(std::string_view key) const;
  std::vector<std::string> texts(std::string_view key) const;

  // Whether it is one of these, which are written as JSON.
  bool is(std::string_view key, std::initializer_list<std::string_view> values) const;
  // Absent, false or empty.
  bool is_blank(std::string_view key) const;
  // Refuses any value but these. An absent key passes.
  void expect(std::string_view key, std::initializer_list<std::string_view> allowed) const;
  // Notes keys that have no bearing on the results.
  void ignore(std::initializer_list<std::string_view> keys) const;
  // The same for all that is in this object, at any depth.
  void ignore_all() const;

  // This object's keys that nothing has asked for, each with its path.
  std::vector<std::string> unread_keys() const;
  void refuse_unread_keys() const;
  // Refuses an override that nothing has asked for, anywhere in the file.
  void refuse_unread_overrides() const;

  // "FILE: KEY is VALUE. " and then the explanation.
  [[noreturn]] void refuse(std::string_view key, std::string_view explanation) const;

 private:
  struct Document;

  Settings(std::shared_ptr<Document> document, const Json* object, std::string prefix);
  const Json* find(std::string_view key) const;
  std::vector<const Json*> list(std::string_view key) const;

  std::shared_ptr<Document> document_;
  const Json* object_;  // Null when absent.
  std::string prefix_;  // "text_config."
};

}  // namespace plait
