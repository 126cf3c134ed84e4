#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include <array>
#include <memory>

namespace plait {
namespace {

spdlog::level::level_enum to_spdlog(LogLevel level) {
  constexpr std::array kLevels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                               spdlog::level::err};
  return kLevels.at(static_cast<size_t>(level));
}

spdlog::logger& logger() {
  static spdlog::logger instance = [] {
    spdlog::logger made("plait", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
    made.set_pattern("%T %^%-7l%$ %v");
    return made;
  }();
  return instance;
}

}  // namespace

void set_log_level(LogLevel level) { logger().set_level(to_spdlog(level)); }

void log_message(LogLevel level, std::string_view format, std::format_args args) {
  if (!logger().should_log(to_spdlog(level))) return;
  const std::string text = std::vformat(format, args);
  logger().log(to_spdlog(level), std::string_view(text));
}

}  // namespace plait
