// Watches DeepSeek's FP32 passes over one sequence, on a host back end and without a drafter.
#pragma once

#include <map>
#include <string>

#include "models/deepseek/table.h"
#include "trace/forwarding_backend.h"

namespace plait::test {

// Values have the fixture's names without the prompt's, such as "layers.3.attn_in".
class Recorder final : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  std::map<std::string, Table> seen;  // With the rows of one step after another.
  std::map<std::string, Table> fed;   // In place of attn_in and ffn_in, in a single step.

  void begin_step(const BeginStepArgs& args) override;
  void stage_ngrams(const StageNgramsArgs& args) override;
  void mix_streams(const MixStreamsArgs& args) override;
  void gate_streams(const GateStreamsArgs& args) override;
  void store_entries(const StoreEntriesArgs& args) override;
  void choose_entries(const ChooseEntriesArgs& args) override;
  void mx_experts(const MxExpertsArgs& args) override;

 private:
  // Of the layer whose sublayer was entered last.
  std::string name_of(const char* value) const;
  void add(const std::string& name, const Table& rows);

  int entered_ = 0;  // Sublayers, in this step.
};

}  // namespace plait::test
