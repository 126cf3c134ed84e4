// "gptq" and "awq", and "auto-round", which stores in the layout of either.
#include "checkpoint/writers/writers.h"

namespace plait {
namespace {

constexpr Scheme kDefault{.format = WeightFormat::kInt4, .group = 128};

// For the whole model, or as an override of `base` for some modules.
Scheme read_scheme(const Settings& settings, const Scheme& base) {
  if (settings.has("bits") && !settings.is("bits", {"4"})) settings.refuse("bits", kFormats);
  const int group = read_group(settings, base.group);
  if (group > 0 && settings.flag("desc_act", false) && !settings.flag("static_groups", false)) {
    settings.refuse("desc_act", kNoActivationOrder);
  }
  return {
      .format = WeightFormat::kInt4, .group = group, .zeros = !settings.flag("sym", !base.zeros)};
}

void exempt_head(const Settings& declared, Quantization& quantization) {
  quantization.add_rule(declared, "quant_method", Match::kExact, "lm_head", {});
}

}  // namespace

void read_gptq(const Settings& declared, Quantization& quantization) {
  const char* const format = declared.has("checkpoint_format") ? "checkpoint_format" : "format";
  declared.expect(format, {R"("gptq")", R"("gptq_v2")"});
  declared.expect("is_marlin_format", {"false"});
  declared.expect("pack_dtype", {R"("int32")"});
  quantization.gptq_zero_offset = declared.text(format, "gptq") == "gptq" ? 1 : 0;

  const Scheme usual = read_scheme(declared, kDefault);
  quantization.set_usual(usual);
  if (!declared.flag("lm_head", false)) exempt_head(declared, quantization);
  quantization.exempt(declared, "modules_to_not_convert", Match::kSubstring);
  const Settings rules = declared.child("dynamic");
  for (const std::string& key : rules.keys()) {
    const bool skips = key.starts_with("-:");
    quantization.add_rule(rules, key, Match::kRegex,
                          key.substr(skips || key.starts_with("+:") ? 2 : 0),
                          skips ? Scheme{} : read_scheme(rules.child(key), usual));
  }
}

void read_awq(const Settings& declared, Quantization& quantization) {
  for (const char* key : {"version", "format"}) declared.expect(key, {R"("gemm")", R"("GEMM")"});
  Scheme usual = read_scheme(declared, kDefault);
  usual.zeros = declared.flag("zero_point", true);
  quantization.set_usual(usual);
  exempt_head(declared, quantization);
  quantization.exempt(declared, "modules_to_not_convert", Match::kSubstring);
}

void read_auto_round(const Settings& declared, Quantization& quantization) {
  declared.expect("data_type", {R"("int")"});
  declared.expect("packing_format", {R"("auto_round:auto_gptq")", R"("auto_round:auto_awq")",
                                     R"("auto_round:gptqmodel")", R"("auto_round")"});
  const std::string packing = declared.text("packing_format", "auto_round:auto_gptq");
  quantization.gptq_zero_offset = packing == "auto_round:auto_gptq" ? 1 : 0;
  if (declared.integer("act_bits", 1, 32, 16) < 16) quantization.notes.emplace(kWideActivations);

  const Scheme usual = read_scheme(declared, kDefault);
  quantization.set_usual(usual);
  const Settings rules = declared.child("extra_config");
  for (const std::string& key : rules.keys()) {
    const Settings rule = rules.child(key);
    const bool regex = key.find_first_of("*\\^$[(|") != std::string::npos;
    quantization.add_rule(rules, key, regex ? Match::kRegex : Match::kPrefix,
                          regex ? ".*?(?:" + key + ")" : key,
                          rule.is("bits", {"16", "32"}) ? Scheme{} : read_scheme(rule, usual));
  }
  exempt_head(declared, quantization);
}

}  // namespace plait
