#include "checkpoint/module_patterns.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fnmatch.h>
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <memory>
#include <new>

#include "base/error.h"

namespace plait {
namespace {

std::function<bool(const std::string&)> compile(const std::string& pattern) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  const std::shared_ptr<pcre2_code> code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(), PCRE2_ANCHORED,
                    &error, &offset, nullptr),
      pcre2_code_free);
  if (!code) {
    std::array<PCRE2_UCHAR, 256> text{};
    pcre2_get_error_message(error, text.data(), text.size());
    throw Error(reinterpret_cast<const char*>(text.data()));
  }
  return [code](const std::string& module) {
    const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> data(
        pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    if (!data) throw std::bad_alloc();
    return pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(module.data()), module.size(), 0, 0,
                       data.get(), nullptr) >= 0;
  };
}

}  // namespace

void ModulePatterns::add(Match match, const std::string& pattern) {
  const size_t number = count_++;
  if (match == Match::kRegex) {
    tests_.push_back({number, compile(pattern)});
  } else if (match == Match::kSubstring) {
    tests_.push_back({number, [pattern](const std::string& module) {
                        return module.find(pattern) != std::string::npos;
                      }});
  } else if (match == Match::kGlob && pattern.find_first_of("*?[") != std::string::npos) {
    tests_.push_back({number, [pattern](const std::string& module) {
                        return ::fnmatch(pattern.c_str(), module.c_str(), 0) == 0;
                      }});
  } else {
    (match == Match::kPrefix ? prefixes_ : exact_).emplace(pattern, number);
  }
}

std::optional<size_t> ModulePatterns::first_match(const std::string& module) const {
  size_t first = count_;
  if (const auto found = exact_.find(module); found != exact_.end()) first = found->second;
  for (size_t end = module.size(); end != 0 && end != std::string::npos;
       end = module.rfind('.', end - 1)) {
    const auto found = prefixes_.find(std::string_view(module).substr(0, end));
    if (found != prefixes_.end()) first = std::min(first, found->second);
  }
  for (const Test& test : tests_) {
    if (test.number > first) break;
    if (test.passes(module)) return test.number;
  }
  return first < count_ ? std::optional(first) : std::nullopt;
}

}  // namespace plait
