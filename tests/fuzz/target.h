// A parser under test. libFuzzer and the seeded tests drive the same ones.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace plait::fuzz {

using Inputs = std::vector<std::string>;

struct Target {
  std::string_view name;
  // Whether the input was accepted. Any exception that comes out is a fault.
  bool (*run)(std::string_view input) = nullptr;
  Inputs seeds;   // All are accepted.
  Inputs faults;  // Each once broke it.
  int quick_runs = 0;
};

const std::vector<Target>& targets();

Target safetensors_target();
Target layouts_target();
Target model_config_target();
Target quantization_target();
Target generation_config_target();
Target drafter_config_target();
Target tokenizer_file_target();
Target tokenizer_text_target();
Target template_target();
Target answer_target();
Target tools_preamble_target();
Target request_target();
Target trace_target();

// Throws std::logic_error, which no parser takes for a refusal.
void require(bool holds, std::string_view property, std::string_view detail = {});

// A file in a folder that lasts as long as the process. Returns its path.
std::filesystem::path write_file(const std::filesystem::path& name, std::string_view contents);

// Every byte, a few merges, and added tokens of each kind.
std::string small_tokenizer_json();

}  // namespace plait::fuzz
