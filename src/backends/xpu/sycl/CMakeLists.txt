# libplait_xpu.so. CMake has one C++ compiler for a project, so DPC++ is run by hand.
set(compiler "${PLAIT_SYCL_PREFIX}/bin/icpx" -fsycl -fno-sycl-rdc --target=x86_64-conda-linux-gnu
             "--gcc-toolchain=${PLAIT_SYCL_PREFIX}"
             "--sysroot=${PLAIT_SYCL_PREFIX}/x86_64-conda-linux-gnu/sysroot")
# DPC++ would otherwise reorder sums, contract them, and round quotients and roots loosely.
set(exact -fp-model=precise -ffp-contract=off -foffload-fp32-prec-div -foffload-fp32-prec-sqrt)
set(flags -std=c++20 -O2 -fPIC ${exact} -Wall -Wextra -Werror -Wno-missing-field-initializers
          -Wno-missing-designated-field-initializers -Wno-overriding-option -fsycl-device-code-split=per_source
          -fno-sycl-id-queries-fit-in-int
          "-I${PROJECT_SOURCE_DIR}/src")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.cc)
set(objects)
foreach(source IN LISTS sources)
  string(REPLACE "/" "_" object "${source}.o")
  set(targets ${PLAIT_SYCL_TARGETS})
  if(source STREQUAL "matrix_engines.cc")
    string(REPLACE ",spir64_x86_64" "" targets ${targets})
  endif()
  add_custom_command(
    OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d VERBATIM
    COMMAND ${compiler} ${flags} -fsycl-targets=${targets} -MD -MF ${object}.d -c "${CMAKE_CURRENT_SOURCE_DIR}/${source}"
            -o ${object}
    COMMENT "Building SYCL object ${source}")
  list(APPEND objects ${object})
endforeach()

set(module "${PROJECT_BINARY_DIR}/libplait_xpu.so")
add_custom_command(
  OUTPUT "${module}" DEPENDS ${objects} VERBATIM
  COMMAND ${compiler} -shared ${objects} "-Wl,-rpath,${PLAIT_SYCL_PREFIX}/lib" -o "${module}"
  COMMENT "Linking SYCL module libplait_xpu.so")
add_custom_target(plait_xpu_module DEPENDS "${module}")

# Never built. It gives clang-tidy a command for each source, which it reads as the host's C++.
add_library(plait_xpu_lint OBJECT EXCLUDE_FROM_ALL ${sources})
target_include_directories(plait_xpu_lint PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_include_directories(plait_xpu_lint SYSTEM PRIVATE "${PLAIT_SYCL_PREFIX}/include")
