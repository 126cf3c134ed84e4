plait_library(reference DEPS ops Threads::Threads)
