plait_library(checkpoint DEPS ops simdjson::simdjson)
