plait_library(ops DEPS base)
