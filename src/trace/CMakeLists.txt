plait_library(trace DEPS ops scheduler)
target_link_libraries(plait_trace PRIVATE NVTX::headers)
