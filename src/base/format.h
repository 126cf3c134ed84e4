// Text for people: messages and sizes.
#pragma once

#include <cstdint>
#include <format>
#include <string>
#include <string_view>

namespace plait {

std::string format_packed(std::string_view format, std::format_args args);

// std::format, with its body compiled once. Calling std::format costs each file seconds of build.
template <typename... Args>
std::string str(std::format_string<const Args&...> format, const Args&... args) {
  return format_packed(format.get(), std::make_format_args(args...));
}

// "512 B", "1.25 MiB", "34.9 GiB".
std::string format_bytes(uint64_t bytes);

}  // namespace plait
