plait_library(test_support DEPS base)
target_include_directories(plait_test_support PUBLIC "${PROJECT_SOURCE_DIR}/tests")
# Only this file knows the checkout's path, so all others are cached across checkouts.
set_source_files_properties(paths.cc PROPERTIES
                            COMPILE_DEFINITIONS PLAIT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
