plait_library(hub DEPS base CURL::headers OpenSSL::Crypto)
