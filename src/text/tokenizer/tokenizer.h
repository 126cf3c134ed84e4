// Byte-level BPE, read from a Hugging Face tokenizer.json.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace plait {

// Immutable once loaded: copies share their tables, and any thread may call any method.
//
// A model may have more rows than its tokenizer has tokens. Such ids, and negative ones, are
// tolerated everywhere: they have no bytes and are not special.
class Tokenizer {
 public:
  // Reads tokenizer.json, and the tokens that tokenizer_config.json adds to it. Throws ConfigError,
  // which names any step of the pipeline that is not implemented.
  static Tokenizer load(const std::filesystem::path& folder);

  // The same, from the text of a tokenizer.json.
  static Tokenizer from_json(std::string_view json);

  // `add_special_tokens` wraps the text as the file's post-processor says (Llama's BOS). Added
  // tokens written in `text` are recognised either way. Throws RequestError for invalid UTF-8.
  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens) const;

  // Valid UTF-8: bytes that form no character become U+FFFD.
  std::string decode(std::span<const int32_t> ids, bool skip_special_tokens = false) const;

  // What the token stands for, which may be part of a character.
  std::string_view token_bytes(int32_t id) const;

  // As the vocabulary spells it: "Ġworld", "<|im_end|>".
  std::string token_string(int32_t id) const;

  // The inverse of token_string.
  std::optional<int32_t> token_id(std::string_view token_string) const;

  bool is_special(int32_t id) const;

  // One past the highest id.
  int32_t size() const;

  // `eos_token` of tokenizer_config.json.
  std::optional<int32_t> eos_id() const;

 private:
  struct Tables;

  explicit Tokenizer(std::shared_ptr<const Tables> tables);

  std::shared_ptr<const Tables> tables_;
};

}  // namespace plait
