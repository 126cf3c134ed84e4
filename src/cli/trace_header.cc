#include "cli/trace_header.h"

#include "base/format.h"
#include "base/json.h"

namespace plait {
namespace {

const char* flag_value(DType type) {
  return type == DType::kF32    ? "float32"
         : type == DType::kF16  ? "float16"
         : type == DType::kBF16 ? "bfloat16"
                                : "fp8";
}

std::vector<std::string> arguments_of(const ModelFlags& flags) {
  std::vector<std::string> arguments;
  const auto add = [&](const char* flag, const std::string& value, std::string_view usual = {}) {
    if (value != usual) arguments.push_back(str("--{}={}", flag, value));
  };
  const auto toggle = [&](const char* flag, bool given) {
    if (given) arguments.push_back(str("--{}", flag));
  };
  std::error_code error;
  const std::filesystem::path folder = std::filesystem::canonical(flags.model, error);
  add("model", error ? flags.model : folder.string());
  add("revision", flags.revision);
  add("load-format", flags.load_format == LoadFormat::kDummy ? "dummy" : "");
  add("hf-overrides", flags.hf_overrides);
  add("quantization", flags.formats.quantization);
  toggle("requantize", flags.formats.requantize);
  add("activation-dtype", flags.formats.bf16_activations ? "bfloat16" : "");
  add("dtype", flag_value(flags.formats.activations), "bfloat16");
  add("kv-cache-dtype", flags.state.cache ? flag_value(*flags.state.cache) : "");
  add("mamba-ssm-cache-dtype", flag_value(flags.state.recurrent), "float32");
  add("speculative-config", flags.speculation.config);
  toggle("no-speculation", flags.speculation.off);
  const Layout& layout = flags.parallel.layout;
  add("tensor-parallel-size", str("{}", layout.tensor), "1");
  add("pipeline-parallel-size", str("{}", layout.pipeline), "1");
  add("data-parallel-size", str("{}", layout.data), "1");
  add("decode-context-parallel-size", str("{}", layout.context), "1");
  add("cp-kv-cache-interleave-size", str("{}", layout.interleave), "1");
  toggle("enable-expert-parallel", layout.whole_experts);
  return arguments;
}

}  // namespace

bool loads_model(std::string_view argument) {
  static const auto flags = trace::NameList::parse(
      "model,revision,load-format,hf-overrides,quantization,requantize,activation-dtype,dtype,"
      "kv-cache-dtype,mamba-ssm-cache-dtype,speculative-config,no-speculation,tensor-parallel-size,"
      "pipeline-parallel-size,data-parallel-size,decode-context-parallel-size,"
      "cp-kv-cache-interleave-size,enable-expert-parallel");
  return argument.starts_with("--") &&
         flags.lists(argument.substr(0, argument.find('=')).substr(2));
}

Json describe_run(const ModelFlags& flags, const ModelInfo& model, Backend& backend) {
  const Layout& layout = flags.parallel.layout;
  return {{"plait", PLAIT_VERSION},
          {"architecture", model.architecture},
          {"shape",
           {{"layers", model.layers},
            {"hidden", model.hidden},
            {"experts", model.experts},
            {"vocabulary", model.vocabulary}}},
          {"device", str("{} ({})", backend.device().name(), backend.name())},
          {"layout",
           {{"tensor", layout.tensor},
            {"pipeline", layout.pipeline},
            {"data", layout.data},
            {"context", layout.context},
            {"interleave", layout.interleave},
            {"whole_experts", layout.whole_experts}}},
          {"arguments", arguments_of(flags)}};
}

}  // namespace plait
