plait_library(models DEPS checkpoint parallel text)
