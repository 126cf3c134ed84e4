plait_test(models DEPS models engine trace reference cpu)
