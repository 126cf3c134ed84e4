plait_library(runner DEPS ops parallel scheduler speculation trace)
