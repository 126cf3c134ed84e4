# The three kinds of target. In DEPS, a bare name is a folder's library (`ops` is `plait_ops`), and
# a name with `::` is an imported one. `cuda` is dropped from a build without CUDA.

function(plait_link target scope)
  foreach(dependency IN LISTS ARGN)
    if(NOT dependency MATCHES "::|^plait_")
      set(dependency plait_${dependency})
    endif()
    if(PLAIT_CUDA OR NOT dependency MATCHES "^(plait_cuda|CUDA::.*)$")
      target_link_libraries(${target} ${scope} ${dependency})
    endif()
  endforeach()
endfunction()

# Every source file in and below the current folder, except a program's main.cc.
function(plait_folder_sources result)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc *.cu)
  list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
  if(NOT PLAIT_CUDA)
    list(FILTER sources EXCLUDE REGEX "\\.cu$")
  endif()
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

# plait_library(NAME DEPS ...): the current folder as the static library plait_NAME.
function(plait_library name)
  cmake_parse_arguments(arg "" "" DEPS ${ARGN})
  plait_folder_sources(sources)
  if(sources)
    add_library(plait_${name} STATIC ${sources})
    set(scope PUBLIC)
  else()
    add_library(plait_${name} INTERFACE)
    set(scope INTERFACE)
  endif()
  target_include_directories(plait_${name} ${scope} "${PROJECT_SOURCE_DIR}/src")
  plait_link(plait_${name} ${scope} ${arg_DEPS})
endfunction()

# plait_executable(NAME SOURCES ... DEPS ...): the program NAME, at the top of the build folder.
function(plait_executable name)
  cmake_parse_arguments(arg "" "" "SOURCES;DEPS" ${ARGN})
  add_executable(${name} ${arg_SOURCES})
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}/src")
  plait_link(${name} PRIVATE ${arg_DEPS})
endfunction()

# plait_test(NAME [OPTIMIZE] DEPS ...): the current folder as the GoogleTest program NAME_test.
# Tests compile faster unoptimised; OPTIMIZE is for those that do heavy arithmetic themselves.
function(plait_test name)
  cmake_parse_arguments(arg OPTIMIZE "" DEPS ${ARGN})
  plait_folder_sources(sources)
  if(NOT sources)
    return()
  endif()
  plait_executable(${name}_test SOURCES ${sources} DEPS ${arg_DEPS} test_support GTest::gtest_main)
  target_compile_options(${name}_test PRIVATE
                         "$<$<COMPILE_LANGUAGE:CXX>:$<IF:$<BOOL:${arg_OPTIMIZE}>,-O1,-O0>>")
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
endfunction()
