# The libraries of scripts/pins/core.txt, as targets.
# Left to chance, the flag appears at the second configuration, and everything is compiled again.
set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(GTest CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(OpenSSL CONFIG REQUIRED)
find_package(simdjson CONFIG REQUIRED)
find_package(utf8proc CONFIG REQUIRED)
find_package(yaml-cpp CONFIG REQUIRED)

# A target for a library whose own CMake package is absent or brings more than we want.
function(plait_import target header)
  cmake_parse_arguments(arg "" "" "DEFINES;LINK" ${ARGN})
  find_path(${target}_include ${header} REQUIRED NO_CACHE)
  add_library(${target} INTERFACE IMPORTED)
  target_include_directories(${target} INTERFACE "${${target}_include}")
  target_compile_definitions(${target} INTERFACE ${arg_DEFINES})
  target_link_libraries(${target} INTERFACE ${arg_LINK})
endfunction()

find_library(pcre2_library pcre2-8 REQUIRED NO_CACHE)
plait_import(PCRE2::8BIT pcre2.h LINK "${pcre2_library}")
find_library(prometheus_library prometheus-cpp-core REQUIRED NO_CACHE)
plait_import(prometheus::core prometheus/registry.h LINK "${prometheus_library}")
plait_import(Boost::headers boost/beast.hpp)
plait_import(spdlog::spdlog spdlog/logger.h DEFINES SPDLOG_USE_STD_FORMAT)
# libcurl is opened at run time, and only for a download.
plait_import(CURL::headers curl/curl.h LINK ${CMAKE_DL_LIBS})

add_library(NVTX::headers INTERFACE IMPORTED)
target_include_directories(NVTX::headers INTERFACE "${PLAIT_NVTX_PREFIX}/targets/x86_64-linux/include")
target_link_libraries(NVTX::headers INTERFACE ${CMAKE_DL_LIBS})

# XGrammar's own CMake insists on Python bindings. Its log calls end in sampling/grammar.cc.
file(GLOB xgrammar_sources "${PLAIT_XGRAMMAR}/cpp/*.cc" "${PLAIT_XGRAMMAR}/cpp/converter_ext/*.cc"
     "${PLAIT_XGRAMMAR}/cpp/support/*.cc")
add_library(xgrammar STATIC ${xgrammar_sources})
add_library(xgrammar::xgrammar ALIAS xgrammar)
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 COMPILE_OPTIONS "-O1;-w")
# The parser fills every mask, and while compiling it reads all rules again for each state.
set_source_files_properties("${PLAIT_XGRAMMAR}/cpp/earley_parser.cc" PROPERTIES COMPILE_OPTIONS -O3)
target_compile_definitions(xgrammar PRIVATE NDEBUG XGRAMMAR_LOG_CUSTOMIZE=1
                           XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0)
target_include_directories(xgrammar PRIVATE "${PLAIT_XGRAMMAR}/3rdparty/picojson")
target_include_directories(xgrammar SYSTEM PUBLIC "${PLAIT_XGRAMMAR}/include"
                           "${PLAIT_XGRAMMAR}/3rdparty/dlpack/include")

if(PLAIT_CUDA)
  # Only the runtime is linked, statically, so the binary starts on a machine with no driver.
  set(toolkit "${PLAIT_CUDA_PREFIX}/targets/x86_64-linux")
  add_library(CUDA::cudart_static STATIC IMPORTED)
  set_target_properties(CUDA::cudart_static PROPERTIES
                        IMPORTED_LOCATION "${toolkit}/lib/libcudart_static.a")
  target_include_directories(CUDA::cudart_static INTERFACE
                             "${toolkit}/include" "${toolkit}/include/cccl")
  target_link_libraries(CUDA::cudart_static INTERFACE Threads::Threads ${CMAKE_DL_LIBS} rt)
  # Seen only by what links the CUDA back end, so the rest is cached across both kinds of build.
  target_compile_definitions(CUDA::cudart_static INTERFACE PLAIT_WITH_CUDA)
endif()
