// An open file descriptor, and its owner.
#pragma once

#include <unistd.h>

#include <utility>

namespace plait {

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  ~Descriptor() {
    if (number_ >= 0) ::close(number_);
  }
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }

  // Negative if it holds none.
  int get() const { return number_; }

 private:
  int number_;
};

}  // namespace plait
