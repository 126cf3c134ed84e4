// A trace's digests, by request and position, whatever steps they were made in.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "ops/digest.h"
#include "trace/reading/reader.h"

namespace plait::trace {

// Gives equal texts one number, for the traces that share it.
class Texts {
 public:
  int number_of(const std::string& text);
  const std::string& operator[](int number) const { return texts_[number]; }

 private:
  std::map<std::string, int> numbers_;
  std::vector<std::string> texts_;
};

struct Value {
  enum Kind : uint8_t { kReal, kChoice, kCodes, kToken };

  // These say which value of its request it is.
  int32_t position = 0;
  int32_t layer = 0;
  int32_t role = 0;     // Among the Texts.
  int32_t ordinal = 0;  // Among those with the same of the three.
  int32_t part = 0;     // The rank's place among those that split the layer.

  Kind kind = kReal;
  int32_t op = 0;  // Among the Texts, like the next.
  int32_t tensor = 0;
  int32_t index = 0;
  int32_t width = 0;
  int32_t rank = 0;
  uint64_t step = 0;
  Digest digest{};  // A token has only its id, as the hash.

  auto key() const { return std::tie(position, layer, role, ordinal, part); }
};

struct RequestValues {
  uint64_t id = 0;
  std::optional<std::string> label;
  int choice = 0;
  std::vector<int32_t> prompt;
  std::vector<Value> values;  // By key. A replayed position has several.
};

// With `whole`, it takes only what does not depend on how ranks split the layers.
std::vector<RequestValues> read_values(TraceReader& reader, Texts& texts, bool whole);

}  // namespace plait::trace
