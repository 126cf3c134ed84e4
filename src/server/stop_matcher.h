// Finds stop strings in text that arrives in pieces.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace plait {

// The string that ends first wins, and the longer of two that end together, so the result is the
// same however the text is split. Copies share the strings and go on independently.
class StopMatcher {
 public:
  // No string may be empty. `keep_match` leaves the one that matched in the text.
  StopMatcher(const std::vector<std::string>& stops, bool keep_match);

  // Appends to `out` the text that is now known to stay, holding back a possible start. Returns the
  // string that matched, if one did: the text ends there.
  const std::string* push(std::string_view text, std::string& out);

  // Appends what was held back, when the text ends without a match.
  void flush(std::string& out);

 private:
  // Knuth-Morris-Pratt, so that a byte costs the same however long the strings are.
  struct Pattern {
    std::string text;
    std::vector<uint32_t> fallback;  // [i]: the longest proper border of the first i + 1 bytes.

    uint32_t step(uint32_t matched, char byte) const;
  };

  void release(size_t bytes, std::string& out);

  std::shared_ptr<const std::vector<Pattern>> patterns_;
  std::vector<uint32_t> matched_;  // For each pattern, how much of it the text ends with.
  std::string held_;
  bool keep_match_;
};

}  // namespace plait
