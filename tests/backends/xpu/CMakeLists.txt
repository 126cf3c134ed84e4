plait_test(xpu DEPS xpu parallel trace)
