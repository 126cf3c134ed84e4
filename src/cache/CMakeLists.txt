plait_library(cache DEPS base)
