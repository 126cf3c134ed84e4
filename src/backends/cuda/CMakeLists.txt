plait_library(cuda DEPS ops CUDA::cudart_static)
