// Logging to standard error. A message is one line: a line break in it is shown as \n.
#pragma once

#include <cstdint>
#include <format>
#include <string>
#include <string_view>

namespace plait {

enum class LogLevel : uint8_t { kDebug, kInfo, kWarning, kError };

// Messages below `level` are dropped. The default is kInfo.
void set_log_level(LogLevel level);

// Formatting happens behind this call, so that callers do not each compile std::format's body.
void log_message(LogLevel level, std::string_view format, std::format_args args);

template <typename... Args>
void log_debug(std::format_string<const Args&...> format, const Args&... args) {
  log_message(LogLevel::kDebug, format.get(), std::make_format_args(args...));
}

template <typename... Args>
void log_info(std::format_string<const Args&...> format, const Args&... args) {
  log_message(LogLevel::kInfo, format.get(), std::make_format_args(args...));
}

template <typename... Args>
void log_warning(std::format_string<const Args&...> format, const Args&... args) {
  log_message(LogLevel::kWarning, format.get(), std::make_format_args(args...));
}

template <typename... Args>
void log_error(std::format_string<const Args&...> format, const Args&... args) {
  log_message(LogLevel::kError, format.get(), std::make_format_args(args...));
}

}  // namespace plait
