plait_test(engine DEPS engine models trace cpu cuda xpu)
