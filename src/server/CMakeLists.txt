plait_library(server DEPS engine models text Boost::headers)
