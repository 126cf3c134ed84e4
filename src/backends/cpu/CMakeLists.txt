plait_library(cpu DEPS ops hwy::hwy)

# Without these, instrumented kernels keep their vectors in memory and run four times slower.
if(PLAIT_SANITIZER)
  string(APPEND CMAKE_CXX_COMPILE_OBJECT " -O2")
  set_source_files_properties(simd/kernels.cc PROPERTIES COMPILE_OPTIONS
                              -fno-sanitize-address-use-after-scope)
endif()
