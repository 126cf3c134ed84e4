#include "server/stop_matcher.h"

#include <algorithm>

#include "base/error.h"

namespace plait {

uint32_t StopMatcher::Pattern::step(uint32_t matched, char byte) const {
  while (matched > 0 && text[matched] != byte) matched = fallback[matched - 1];
  return text[matched] == byte ? matched + 1 : 0;
}

StopMatcher::StopMatcher(const std::vector<std::string>& stops, bool keep_match)
    : matched_(stops.size()), keep_match_(keep_match) {
  std::vector<Pattern> patterns;
  for (const std::string& stop : stops) {
    PLAIT_CHECK(!stop.empty());
    Pattern& pattern = patterns.emplace_back(stop, std::vector<uint32_t>(stop.size()));
    for (size_t i = 1; i < stop.size(); ++i) {
      pattern.fallback[i] = pattern.step(pattern.fallback[i - 1], stop[i]);
    }
  }
  patterns_ = std::make_shared<const std::vector<Pattern>>(std::move(patterns));
}

const std::string* StopMatcher::push(std::string_view text, std::string& out) {
  for (const char byte : text) {
    held_ += byte;
    const std::string* match = nullptr;
    for (size_t i = 0; i < matched_.size(); ++i) {
      const Pattern& pattern = (*patterns_)[i];
      matched_[i] = pattern.step(matched_[i], byte);
      if (matched_[i] == pattern.text.size() && (!match || matched_[i] > match->size())) {
        match = &pattern.text;
      }
    }
    if (match) {
      if (!keep_match_) held_.resize(held_.size() - match->size());
      flush(out);
      return match;
    }
  }
  const size_t doubtful = keep_match_ || matched_.empty() ? 0 : std::ranges::max(matched_);
  release(held_.size() - doubtful, out);
  return nullptr;
}

void StopMatcher::flush(std::string& out) { release(held_.size(), out); }

void StopMatcher::release(size_t bytes, std::string& out) {
  out.append(held_, 0, bytes);
  held_.erase(0, bytes);
}

}  // namespace plait
