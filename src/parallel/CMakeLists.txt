plait_library(parallel DEPS ops)
