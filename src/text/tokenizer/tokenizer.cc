#include "text/tokenizer/tokenizer.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/format.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/nfc.h"
#include "text/tokenizer/pre_tokenizer.h"
#include "text/utf8.h"

namespace plait {
namespace {

using tokenizer::AddedToken;
using tokenizer::Spec;

// Positions in a word are 32 bits wide, and normalising can triple a text.
constexpr size_t kMaxTextBytes = std::numeric_limits<int32_t>::max() / 4;

struct Token {
  std::string spelling;
  std::string bytes;
  bool special = false;
};

Token make_token(std::string spelling, bool special) {
  std::string bytes = tokenizer::bytes_of_spelling(spelling).value_or(spelling);
  return {std::move(spelling), std::move(bytes), special};
}

tokenizer::AddedTokenMatcher make_matcher(const Spec& spec, bool normalized) {
  std::vector<AddedToken> tokens;
  for (AddedToken token : spec.added_tokens) {
    if (token.normalized != normalized) continue;
    if (normalized && spec.nfc) token.content = tokenizer::to_nfc(token.content);
    tokens.push_back(std::move(token));
  }
  return tokenizer::AddedTokenMatcher(std::move(tokens));
}

template <typename Action>
auto blaming(const std::filesystem::path& file, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    throw ConfigError(str("Cannot use {}: {}.", file.string(), error.what()));
  }
}

}  // namespace

struct Tokenizer::Tables {
  explicit Tables(Spec spec)
      : raw_matcher(make_matcher(spec, false)),
        normalized_matcher(make_matcher(spec, true)),
        pre_tokenizer(spec.split_steps),
        bpe(spec),
        nfc(spec.nfc),
        prefix_ids(std::move(spec.prefix_ids)),
        suffix_ids(std::move(spec.suffix_ids)),
        eos_token(std::move(spec.eos_token)) {
    tokens.reserve(spec.vocabulary.size() + spec.added_tokens.size());
    for (std::string& spelling : spec.vocabulary) {
      tokens.push_back(make_token(std::move(spelling), false));
    }
    for (const AddedToken& added : spec.added_tokens) {
      tokens.resize(std::max(tokens.size(), static_cast<size_t>(added.id) + 1));
      tokens[added.id] = make_token(added.content, added.special);
      added_ids.emplace(added.content, added.id);
    }
  }

  const Token& token(int32_t id) const {
    static const Token kAbsent;
    return id >= 0 && id < std::ssize(tokens) ? tokens[id] : kAbsent;
  }

  tokenizer::AddedTokenMatcher raw_matcher;
  tokenizer::AddedTokenMatcher normalized_matcher;
  tokenizer::PreTokenizer pre_tokenizer;
  tokenizer::Bpe bpe;
  bool nfc;
  std::vector<int32_t> prefix_ids;
  std::vector<int32_t> suffix_ids;
  std::string eos_token;
  std::vector<Token> tokens;
  boost::unordered_flat_map<std::string, int32_t> added_ids;
};

Tokenizer::Tokenizer(std::shared_ptr<const Tables> tables) : tables_(std::move(tables)) {}

Tokenizer Tokenizer::load(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / "tokenizer.json";
  const std::filesystem::path config_file = folder / "tokenizer_config.json";
  std::error_code ignored;
  if (!std::filesystem::exists(file, ignored)) {
    throw ConfigError(
        str("{} has no tokenizer.json. Copy the model's there, or pass "
            "--skip-tokenizer-init and send token ids.",
            folder.string()));
  }
  const std::string json = read_file(file);
  Spec spec = blaming(file, [&] { return tokenizer::parse_tokenizer_json(json); });
  if (std::filesystem::exists(config_file, ignored)) {
    const std::string config = read_file(config_file);
    blaming(config_file, [&] { tokenizer::apply_tokenizer_config(config, spec); });
  }
  return Tokenizer(blaming(file, [&] { return std::make_shared<const Tables>(std::move(spec)); }));
}

Tokenizer Tokenizer::from_json(std::string_view json) {
  return Tokenizer(blaming("tokenizer.json", [&] {
    return std::make_shared<const Tables>(tokenizer::parse_tokenizer_json(json));
  }));
}

std::vector<int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  if (text.size() > kMaxTextBytes) {
    throw RequestError(str("The text is longer than {}.", format_bytes(kMaxTextBytes)));
  }
  if (const size_t valid = utf8::valid_bytes(text); valid < text.size()) {
    throw RequestError(str("The text is not valid UTF-8 at byte {}.", valid));
  }
  const Tables& tables = *tables_;
  std::vector<int32_t> ids;
  tokenizer::Bpe::Scratch scratch;
  using Stage = std::function<void(std::string_view)>;
  const Stage merge = [&](std::string_view word) { tables.bpe.encode(word, scratch, ids); };
  const Stage split = [&](std::string_view piece) { tables.pre_tokenizer.split(piece, merge); };
  const Stage normalize = [&](std::string_view piece) {
    tables.normalized_matcher.split(tables.nfc ? tokenizer::to_nfc(piece) : piece, ids, split);
  };
  if (add_special_tokens) ids = tables.prefix_ids;
  tables.raw_matcher.split(text, ids, normalize);
  if (add_special_tokens) ids.insert(ids.end(), tables.suffix_ids.begin(), tables.suffix_ids.end());
  return ids;
}

std::string Tokenizer::decode(std::span<const int32_t> ids, bool skip_special_tokens) const {
  std::string bytes;
  for (const int32_t id : ids) {
    if (!skip_special_tokens || !is_special(id)) bytes += token_bytes(id);
  }
  std::string text;
  if (!utf8::append_repaired(text, bytes).empty()) text += utf8::kReplacement;
  return text;
}

std::string_view Tokenizer::token_bytes(int32_t id) const { return tables_->token(id).bytes; }

std::string Tokenizer::token_string(int32_t id) const { return tables_->token(id).spelling; }

std::optional<int32_t> Tokenizer::token_id(std::string_view token_string) const {
  const auto added = tables_->added_ids.find(std::string(token_string));
  if (added != tables_->added_ids.end()) return added->second;
  return tables_->bpe.find_spelling(token_string);
}

bool Tokenizer::is_special(int32_t id) const { return tables_->token(id).special; }

int32_t Tokenizer::size() const { return static_cast<int32_t>(tables_->tokens.size()); }

std::optional<int32_t> Tokenizer::eos_id() const { return token_id(tables_->eos_token); }

}  // namespace plait
