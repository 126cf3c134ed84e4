#include "fuzz/target.h"

#include <stdexcept>

#include "base/format.h"
#include "support/paths.h"

namespace plait::fuzz {

const std::vector<Target>& targets() {
  static const std::vector<Target> kTargets{
      safetensors_target(),    layouts_target(),           model_config_target(),
      quantization_target(),   generation_config_target(), drafter_config_target(),
      tokenizer_file_target(), tokenizer_text_target(),    template_target(),
      answer_target(),         tools_preamble_target(),    request_target(),
      trace_target()};
  return kTargets;
}

void require(bool holds, std::string_view property, std::string_view detail) {
  if (!holds) throw std::logic_error(str("it does not hold that {}. {:.2000}", property, detail));
}

std::filesystem::path write_file(const std::filesystem::path& name, std::string_view contents) {
  static const test::TempDir kFolder;
  std::filesystem::remove(kFolder.path() / name);  // ext4 flushes a file that is overwritten.
  return kFolder.write(name, contents);
}

}  // namespace plait::fuzz
