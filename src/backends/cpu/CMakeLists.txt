plait_library(cpu DEPS ops hwy::hwy)
