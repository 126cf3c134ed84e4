# How every file is compiled and linked.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

# Compilers contract a * b + c differently in each variant of a kernel, which would change bits.
# Designated initialisers leave fields at their defaults on purpose.
set(host_flags -ffp-contract=off -Wall -Wextra -Werror -Wno-missing-field-initializers)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-O2;${host_flags}>")

# The first finds the libraries of a bundle (scripts/bundle.sh).
set(CMAKE_BUILD_RPATH "$ORIGIN/../lib" "${PLAIT_CORE_PREFIX}/lib")
add_link_options(LINKER:--as-needed)

if(PLAIT_CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_STANDARD_REQUIRED ON)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  # Hopper's own code, and portable code: compiled for 8.x, and as PTX for any later GPU.
  set(CMAKE_CUDA_ARCHITECTURES 80 90a-real)
  enable_language(CUDA)
  # ccache cannot rewrite the paths inside a response file.
  set(CMAKE_CUDA_USE_RESPONSE_FILE_FOR_INCLUDES OFF)
  list(JOIN host_flags "," joined)
  set(cuda_flags -O2 -fmad=false --expt-relaxed-constexpr -Werror=all-warnings -Xcompiler=${joined})
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
endif()

# With paths made relative to the checkout, every checkout and build folder shares one cache.
find_program(PLAIT_CCACHE ccache)
if(PLAIT_CCACHE AND PLAIT_CCACHE_DIR)
  set(CMAKE_CXX_COMPILER_LAUNCHER
      "${PLAIT_CCACHE}" "cache_dir=${PLAIT_CCACHE_DIR}" "base_dir=${PROJECT_SOURCE_DIR}"
      hash_dir=false compiler_check=content depend_mode=true)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()
