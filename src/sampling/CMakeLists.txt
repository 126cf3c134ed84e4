plait_library(sampling DEPS ops text xgrammar::xgrammar)
