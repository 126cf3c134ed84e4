plait_library(cuda DEPS ops CUDA::cudart_static)

# Assembles the portable PTX for compute capability 12.0 and 12.1, as such a GPU's driver would.
plait_folder_sources(kernels)
list(FILTER kernels INCLUDE REGEX "\\.cu$")
add_library(cuda_12_check OBJECT EXCLUDE_FROM_ALL ${kernels})
plait_link(cuda_12_check PRIVATE ops)
set_target_properties(cuda_12_check PROPERTIES CUDA_ARCHITECTURES OFF EXPORT_COMPILE_COMMANDS OFF)
target_compile_options(cuda_12_check PRIVATE "--generate-code=arch=compute_80,code=[sm_120,sm_121]")
