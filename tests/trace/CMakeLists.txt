plait_test(trace DEPS trace reference)
