plait_library(text DEPS base Boost::headers PCRE2::8BIT simdjson::simdjson utf8proc::utf8proc)
