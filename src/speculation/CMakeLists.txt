plait_library(speculation DEPS scheduler)
