plait_library(scheduler DEPS cache ops)
