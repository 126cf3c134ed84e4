plait_test(sim OPTIMIZE DEPS scheduler)
