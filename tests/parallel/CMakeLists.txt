plait_test(parallel DEPS parallel)
