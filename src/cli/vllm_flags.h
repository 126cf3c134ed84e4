// What Plait makes of a command line that was written for vLLM.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace plait {

struct ScreenedArguments {
  std::vector<std::string> arguments;  // For Plait's own parser.
  std::vector<std::string> notices;    // A line for each flag that changes nothing.
};

// Takes out the flags of vLLM's that Plait has no setting for. Throws ConfigError for one that asks
// for something Plait does not do.
ScreenedArguments screen_vllm_flags(const std::vector<std::string>& arguments);
std::vector<std::string> screened_flag_names();

// "32k" is 32,000 and "32K" is 32,768; likewise m and g. Only lower case takes a fraction. Nothing
// if the text is not a positive size that fits an int.
std::optional<int> parse_size(std::string_view text);

}  // namespace plait
