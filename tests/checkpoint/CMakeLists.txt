plait_test(checkpoint DEPS checkpoint)
