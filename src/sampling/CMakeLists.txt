plait_library(sampling DEPS ops)
