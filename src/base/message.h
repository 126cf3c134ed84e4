// Plain values as bytes, for another process of the same program.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/error.h"

namespace plait {

// Values are read in the order in which they were put. Reading too much throws Error.
class Message {
 public:
  Message() = default;
  explicit Message(std::vector<std::byte> bytes) : bytes_(std::move(bytes)) {}

  template <typename... Values>
  static Message of(const Values&... values) {
    Message message;
    message.put(values...);
    return message;
  }

  std::span<const std::byte> bytes() const { return bytes_; }

  // Each is trivially copyable, or a vector, string or span of such.
  template <typename... Values>
  void put(const Values&... values) {
    (put_one(values), ...);
  }

  template <typename... Values>
  void get(Values&... values) {
    (get_one(values), ...);
  }

  template <typename Value>
  Value take() {
    Value value{};
    get_one(value);
    return value;
  }

  // Reads a sequence of exactly that length.
  template <typename T>
  void fill(std::span<T> values) {
    require(take<uint64_t>() == values.size());
    read(values.data(), values.size_bytes());
  }

 private:
  template <typename Value>
  static constexpr bool kSequence = requires(const Value& value) { value.data(), value.size(); };

  static void require(bool sound) {
    if (!sound) throw Error("A message from another rank is malformed. Run one version on all.");
  }

  template <typename Value>
  void put_one(const Value& value) {
    if constexpr (kSequence<Value>) {
      put_one(uint64_t{value.size()});
      append(std::as_bytes(std::span(value.data(), value.size())));
    } else {
      static_assert(std::is_trivially_copyable_v<Value>);
      append(std::as_bytes(std::span(&value, 1)));
    }
  }

  template <typename Value>
  void get_one(Value& value) {
    if constexpr (kSequence<Value>) {
      const auto count = take<uint64_t>();
      require(count <= bytes_.size() / sizeof(value[0]));
      value.resize(count);
      read(value.data(), count * sizeof(value[0]));
    } else {
      read(&value, sizeof(value));
    }
  }

  void append(std::span<const std::byte> bytes);
  void read(void* to, size_t count);

  std::vector<std::byte> bytes_;
  size_t read_ = 0;
};

}  // namespace plait
