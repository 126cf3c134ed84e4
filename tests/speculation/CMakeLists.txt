plait_test(speculation DEPS speculation)
plait_executable(draft_probe SOURCES probe/main.cc DEPS cli)
