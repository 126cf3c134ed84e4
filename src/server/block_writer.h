// The base of dialects whose reply is a list of blocks: of reasoning, of text, or one call each.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "server/reply.h"

namespace plait {

class BlockWriter : public ReplyWriter {
 public:
  std::string whole(const Generation& generation, std::span<const ChoiceUpdate> choices) final;
  std::string events(const Generation& generation, const ChoiceUpdate& update) final;

 protected:
  struct Block {
    Part::Kind kind;   // Never kArguments.
    std::string name;  // Of a call.
    std::string text;  // A call's is its arguments.
    std::string label;
  };

  // Each gives events about the last block.
  virtual std::string start_events(const Generation& generation) = 0;
  virtual std::string open_events() = 0;
  virtual std::string delta_events(const std::string& text) = 0;
  virtual std::string close_events() = 0;
  // The plain reply, when all blocks are in.
  virtual Json reply(const Generation& generation) const = 0;

  // A server-sent event, named after its `type`.
  static std::string named_event(const Json& data);

  std::vector<Block> blocks_;
  std::optional<Ending> ending_;
};

}  // namespace plait
