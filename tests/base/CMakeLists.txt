plait_test(base DEPS base)
