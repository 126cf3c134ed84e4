// A reply, as its parsers understand it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace plait {

struct Part {
  enum Kind : uint8_t {
    kReasoning,
    kContent,
    kCall,       // The name of a new call.
    kArguments,  // JSON text, of the last call.
  };

  Kind kind = kContent;
  std::string text;

  bool operator==(const Part&) const = default;
};

// Joins text to the last part where that is of its kind.
inline void append(std::vector<Part>& parts, Part::Kind kind, std::string_view text) {
  if (text.empty()) return;
  if (parts.empty() || parts.back().kind != kind || kind == Part::kCall) parts.push_back({kind});
  parts.back().text += text;
}

inline std::string join(const std::vector<Part>& parts, Part::Kind kind) {
  std::string text;
  for (const Part& part : parts) text += part.kind == kind ? part.text : "";
  return text;
}

}  // namespace plait
