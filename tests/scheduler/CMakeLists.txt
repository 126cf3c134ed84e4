plait_test(scheduler DEPS scheduler)
