plait_library(base DEPS nlohmann_json::nlohmann_json spdlog::spdlog Threads::Threads simdjson::simdjson)
