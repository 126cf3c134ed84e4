// Checking that bad input is refused in the right words.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <string_view>

#include "base/error.h"

namespace plait::test {

inline ::testing::AssertionResult refuses(const std::function<void()>& action,
                                          std::initializer_list<std::string_view> phrases) {
  try {
    action();
  } catch (const ConfigError& error) {
    const std::string_view message = error.what();
    for (const std::string_view phrase : phrases) {
      if (message.find(phrase) == std::string_view::npos) {
        return ::testing::AssertionFailure() << '"' << phrase << "\" is not in: " << message;
      }
    }
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "it was accepted";
}

}  // namespace plait::test
