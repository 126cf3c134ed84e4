// A trace, as `plait trace` reads it for diff, experts and replay.
#include <latch>

#include "backends/cpu/backend.h"
#include "base/error.h"
#include "base/file.h"
#include "engine/engine.h"
#include "fuzz/target.h"
#include "models/load.h"
#include "trace/reading/diff.h"
#include "trace/reading/expert_load.h"
#include "trace/reading/reader.h"
#include "trace/recorder.h"
#include "trace/replay/script.h"
#include "trace/values/tracer.h"

namespace plait::fuzz {
namespace {

constexpr int kVocabulary = 40;
constexpr std::string_view kConfig = R"({"architectures": ["Qwen3MoeForCausalLM"],
  "vocab_size": 40, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1,
  "num_key_value_heads": 1, "num_experts": 4, "num_experts_per_tok": 2,
  "moe_intermediate_size": 32, "max_position_embeddings": 128})";

// Of one short request, with drafts, a mask and scored rows.
std::string record_trace() {
  const auto backend = cpu::make_backend({.threads = 1});
  LoadOptions load{.folder = write_file("traced/config.json", kConfig).parent_path(),
                   .format = LoadFormat::kDummy,
                   .threads = 1};
  load.speculation.method = DraftMethod::kNgram;
  load.speculation.drafts = 2;
  load.speculation.least_match = 1;
  const auto model = load_model(load, *backend);
  const trace::TraceOptions options{load.folder / "trace"};
  {
    trace::Tracer tracer(*backend, options);
    trace::Recorder recorder(options, {},
                             {{"architecture", "tiny"},
                              {"shape", {{"vocabulary", kVocabulary}, {"experts", 4}}},
                              {"device", "cpu"},
                              {"layout", {{"tensor", 1}, {"pipeline", 1}, {"data", 1}}},
                              {"arguments", Json::array()}});
    std::latch finished(1);
    Engine engine(tracer, *model, {.max_num_seqs = 1, .adaptive_drafts = false}, {}, nullptr,
                  &recorder);
    Request request{.prompt = {7, 8, 7},
                    .sampling = {.seed = 1, .prompt_logprobs = 0},
                    .max_tokens = 2,
                    .on_output = [&](const Output& output) {
                      if (output.finish) finished.count_down();
                    }};
    request.constraints.allowed_tokens = {7, 8};
    engine.submit(std::move(request));
    finished.wait();
  }
  return read_file(options.file);
}

const std::string& sound_trace() {
  static const std::string kText = record_trace();
  return kText;
}

bool run(std::string_view input) {
  static const std::filesystem::path kSound = write_file("sound.jsonl", sound_trace());
  const std::filesystem::path path = write_file("trace.jsonl", input);
  bool accepted = true;
  const auto attempt = [&](const auto& work) {
    try {
      work();
    } catch (const ConfigError&) {
      accepted = false;
    }
  };
  attempt([&] { trace::compare_traces(kSound, path); });
  attempt([&] { trace::compare_traces(path, kSound, 0.1); });
  attempt([&] { trace::describe_expert_load(path); });
  attempt([&] {
    trace::TraceReader reader(path);
    trace::Script script(reader);
    for (const trace::ScriptedStep& step : script.steps()) {
      require(step.plan.descriptor.bytes() <= script.limits().descriptor_bytes(),
              "a step fits the device's buffers");
    }
  });
  return accepted;
}

}  // namespace

Target trace_target() {
  std::string no_choice = sound_trace();
  no_choice.replace(no_choice.find("choice"), 1, "v");
  return {"trace", run, {sound_trace()}, {no_choice}, 600};
}

}  // namespace plait::fuzz
