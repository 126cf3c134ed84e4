plait_library(checkpoint DEPS ops PCRE2::8BIT simdjson::simdjson)
