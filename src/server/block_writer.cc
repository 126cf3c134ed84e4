#include "server/block_writer.h"

#include "base/json.h"
#include "server/request_fields.h"

namespace plait {

std::string BlockWriter::whole(const Generation& generation,
                               std::span<const ChoiceUpdate> choices) {
  events(generation, choices.front());
  return json_text(reply(generation));
}

std::string BlockWriter::events(const Generation& generation, const ChoiceUpdate& update) {
  std::string out = update.first ? start_events(generation) : "";
  for (const auto& [kind, text] : update.parts) {
    if (kind != Part::kArguments &&
        (kind == Part::kCall || blocks_.empty() || blocks_.back().kind != kind)) {
      if (!blocks_.empty()) out += close_events();
      blocks_.push_back(
          {.kind = kind, .name = kind == Part::kCall ? text : "", .label = random_label()});
      out += open_events();
    }
    if (kind == Part::kCall) continue;
    blocks_.back().text += text;
    out += delta_events(text);
  }
  ending_ = update.ending;
  if (ending_ && !blocks_.empty()) out += close_events();
  return out;
}

std::string BlockWriter::named_event(const Json& data) {
  return "event: " + data["type"].get<std::string>() + "\ndata: " + json_text(data) + "\n\n";
}

}  // namespace plait
