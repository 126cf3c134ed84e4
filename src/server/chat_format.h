// A chat template, and what trying it out has shown that it can take.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "base/json_fwd.h"
#include "text/template/chat_template.h"

namespace plait {

inline constexpr std::array<std::string_view, 7> kEfforts{"none", "minimal", "low", "medium",
                                                          "high", "xhigh",   "max"};

class ChatFormat {
 public:
  explicit ChatFormat(ChatTemplate chat_template);

  const ChatTemplate& chat_template() const { return template_; }

  // Rewrites what this template would not understand, and nothing else.
  void adapt(Json& messages) const;
  // The nearest level that the template has.
  std::string nearest_effort(const std::string& effort) const;

 private:
  void adapt_content(Json& content) const;

  ChatTemplate template_;
  bool reads_parts_;
  bool knows_developer_;
  bool takes_late_system_;
  std::array<bool, kEfforts.size()> takes_effort_{};
};

// Text, or a list of text parts, as text.
std::string join_parts(const Json& content, std::string_view separator = "\n");

}  // namespace plait
