// Cuts a template into tokens, with transformers' white-space settings (trim_blocks,
// lstrip_blocks).
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/template/value.h"

namespace plait::jinja {

enum class TokenKind : uint8_t { kText, kSymbol, kName, kLiteral, kEnd };

struct Token {
  TokenKind kind = TokenKind::kEnd;
  int line = 0;
  std::string spelling;  // The tags' own {{, }}, {% and %} are symbols too.
  Value value;           // Of text and literals.
};

// The last token is kEnd. Throws Error.
std::vector<Token> tokenize(std::string_view source);

[[noreturn]] void fail_at(int line, std::string_view message);

}  // namespace plait::jinja
