// The chat page at /. The build turns index.html into this function.
#pragma once

#include <string_view>

namespace plait {

std::string_view page_html();

}  // namespace plait
