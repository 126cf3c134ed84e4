plait_library(cache DEPS ops)
