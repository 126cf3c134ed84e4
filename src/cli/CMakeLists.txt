plait_library(cli DEPS batch server trace hub cpu cuda xpu reference CLI11::CLI11 yaml-cpp::yaml-cpp)
target_compile_definitions(plait_cli PRIVATE PLAIT_VERSION="${PROJECT_VERSION}")
plait_executable(plait SOURCES main.cc DEPS cli)
