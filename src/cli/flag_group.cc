#include "cli/flag_group.h"

#include <CLI/CLI.hpp>

namespace plait::declaring {

void FlagGroup::value(const std::string& flag, const char* placeholder, const char* help,
                      Setter set) {
  const auto take = [flag, set = std::move(set)](const CLI::results_t& values) {
    try {
      set(values.back());
    } catch (const Error& expected) {
      throw ConfigError(str("{} takes {}, not \"{}\".", flag, expected.what(), values.back()));
    }
    return true;
  };
  app_.add_option(flag, CLI::callback_t(take), help)
      ->type_name(placeholder)
      ->take_last()
      ->group(title_);
}

CLI::Option* FlagGroup::list(const char* flag, const char* placeholder, const char* help,
                             std::vector<std::string>& target) {
  const auto take = [&target](const CLI::results_t& values) {
    target = values;
    return true;
  };
  return app_.add_option(flag, CLI::callback_t(take), help)
      ->type_name(placeholder)
      ->take_all()
      ->group(title_);
}

void FlagGroup::toggle(const std::string& flag, const char* help, bool& target, bool when_given) {
  const auto set = [&target](bool value) { return [&target, value] { target = value; }; };
  app_.add_flag_callback(flag, set(when_given), help)->trigger_on_parse()->group(title_);
  app_.add_flag_callback("--no-" + flag.substr(2), set(!when_given))->trigger_on_parse()->group("");
}

}  // namespace plait::declaring
