plait_library(parallel DEPS ops)
target_link_libraries(plait_parallel PRIVATE ${CMAKE_DL_LIBS})
