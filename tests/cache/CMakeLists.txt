plait_test(cache DEPS cache)
