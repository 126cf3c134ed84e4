if(PLAIT_CUDA)
  plait_folder_sources(sources)
  plait_executable(op_bench SOURCES main.cc ${sources} DEPS cuda)
endif()
