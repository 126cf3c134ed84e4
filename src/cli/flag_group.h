// Declaring flags. Each value reaches CLI11 as text, with our own conversion, which gives plainer
// errors and spares compiling its templates for every type.
#pragma once

#include <charconv>
#include <functional>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/format.h"

namespace CLI {  // NOLINT(readability-identifier-naming): its own name.
class App;
class Option;
}  // namespace CLI

namespace plait::declaring {

inline constexpr int kMaxInt = std::numeric_limits<int>::max();

// Takes a flag's value. Throws Error with what the flag expects.
using Setter = std::function<void(const std::string&)>;

inline Setter text(std::string& target) {
  return [&target](const std::string& value) { target = value; };
}

template <typename Target, typename Number>
Setter number(Target& target, Number min, Number max) {
  return [&target, min, max](const std::string& value) {
    Number parsed{};
    const char* end = value.data() + value.size();
    const auto [stop, error] = std::from_chars(value.data(), end, parsed);
    if (error != std::errc() || stop != end || !(parsed >= min && parsed <= max)) {
      throw Error(str("{} from {} to {}", std::is_integral_v<Number> ? "an integer" : "a number",
                      min, max));
    }
    target = parsed;
  };
}

template <typename Enum>
Setter choice(Enum& target, std::vector<std::pair<std::string, Enum>> choices) {
  return [&target, choices = std::move(choices)](const std::string& value) {
    std::string names;
    for (const auto& [name, meaning] : choices) {
      if (name == value) return void(target = meaning);
      names.append(names.empty() ? "one of " : ", ").append(name);
    }
    throw Error(names);
  };
}

// Flags under one heading of a subcommand's help. Without a heading, they are not shown.
class FlagGroup {
 public:
  FlagGroup(CLI::App& app, std::string title) : app_(app), title_(std::move(title)) {}

  void value(const std::string& flag, const char* placeholder, const char* help, Setter set);
  CLI::Option* list(const char* flag, const char* placeholder, const char* help,
                    std::vector<std::string>& target);
  // As in vLLM, each has a --no- form.
  void toggle(const std::string& flag, const char* help, bool& target, bool when_given = true);

 private:
  CLI::App& app_;
  std::string title_;
};

}  // namespace plait::declaring
