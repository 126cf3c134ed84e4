plait_test(cpu DEPS cpu)
