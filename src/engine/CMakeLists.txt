plait_library(engine DEPS ops sampling)
