plait_library(engine DEPS runner sampling scheduler)
