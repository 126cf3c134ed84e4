#include "base/message.h"

#include <cstring>

namespace plait {

void Message::append(std::span<const std::byte> bytes) {
  bytes_.insert(bytes_.end(), bytes.begin(), bytes.end());
}

void Message::read(void* to, size_t count) {
  require(count <= bytes_.size() - read_);
  if (count > 0) std::memcpy(to, &bytes_[read_], count);
  read_ += count;
}

}  // namespace plait
