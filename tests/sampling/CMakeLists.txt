plait_test(sampling DEPS sampling)
