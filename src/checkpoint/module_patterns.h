// The ways in which configs name modules.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace plait {

enum class Match : uint8_t {
  kExact,
  kPrefix,  // The module, or one that it lies in.
  kSubstring,
  kGlob,
  kRegex,  // Python's, anchored at the start only.
};

// Numbered from 0 as they are added.
class ModulePatterns {
 public:
  // Throws Error for a regular expression that does not compile.
  void add(Match match, const std::string& pattern);
  std::optional<size_t> first_match(const std::string& module) const;

 private:
  struct Test {
    size_t number = 0;
    std::function<bool(const std::string&)> passes;
  };

  // Lists have hundreds of names and models tens of thousands of modules, so names are looked up.
  std::map<std::string, size_t, std::less<>> exact_;
  std::map<std::string, size_t, std::less<>> prefixes_;
  std::vector<Test> tests_;
  size_t count_ = 0;
};

}  // namespace plait
