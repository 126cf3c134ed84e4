# The harness does arithmetic on whole tensors. The cases only describe them, and compile faster
# unoptimised.
file(GLOB harness CONFIGURE_DEPENDS harness/*.cc)
file(GLOB cases CONFIGURE_DEPENDS *_test.cc)
add_library(plait_conformance OBJECT ${harness} ${cases})
plait_link(plait_conformance PUBLIC reference test_support GTest::gtest)
set_source_files_properties(${harness} PROPERTIES COMPILE_OPTIONS -O1)
set_source_files_properties(${cases} PROPERTIES COMPILE_OPTIONS -O0)

plait_executable(conformance_test SOURCES targets.cc DEPS conformance cpu cuda xpu)
add_test(NAME conformance COMMAND conformance_test --gtest_brief=1)

# For work on GPU kernels: the same tests, without waiting for the CPU back end to compile.
plait_executable(conformance_gpu_test SOURCES targets.cc DEPS conformance cuda xpu)
target_compile_definitions(conformance_gpu_test PRIVATE PLAIT_WITHOUT_CPU)
set_target_properties(conformance_gpu_test PROPERTIES EXCLUDE_FROM_ALL ON)
