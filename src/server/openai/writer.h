// What chat and text completions have in common: the envelope, endings, usage and errors.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/json_fwd.h"
#include "server/openai/logprobs.h"
#include "server/openai/request.h"
#include "server/reply.h"

namespace plait::openai {

class Writer : public ReplyWriter {
 public:
  std::string whole(const Generation& generation, std::span<const ChoiceUpdate> choices) override;
  std::string whole_failure(const StatusError& error) override;
  std::string events(const Generation& generation, const ChoiceUpdate& update) override;
  std::string closing_events(const Generation& generation) override;
  std::string failure_events(const StatusError& error) override;

 protected:
  // `object` is what the reply, or each chunk of it, calls itself.
  Writer(const ServedModel& model, ReplyOptions options, std::string_view id_prefix,
         std::string_view object);

  // Puts the update's text and logprobs in `choice`. What belongs to no choice goes in `reply`.
  virtual void describe(const Generation& generation, const ChoiceUpdate& update, Json& choice,
                        Json& reply) = 0;

  // A choice with only its index, and no ending.
  static Json blank_choice(int index);
  // A stream's event for one choice. `reply` starts as an envelope.
  std::string chunk(Json reply, Json choice, Usage usage) const;
  Json envelope() const;

  const ReplyOptions options_;
  const LogprobFormat logprobs_;

 private:
  Json usage_json(Usage usage) const;
  Json render(const Generation& generation, const ChoiceUpdate& update, Json& reply);

  const std::string id_;
  const std::string_view object_;
  const ServedModel& model_;
  const int64_t created_;
};

}  // namespace plait::openai
