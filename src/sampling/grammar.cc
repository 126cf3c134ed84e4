#include "sampling/grammar.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <mutex>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/thread_pool.h"
#include "sampling/schema_check.h"

namespace {

thread_local std::string first_warning;

}  // namespace

// XGrammar is built to call these. It warns when it leaves a constraint out.
namespace xgrammar {

// NOLINTNEXTLINE(readability-identifier-naming)
[[noreturn]] void LogFatalImpl(const std::string&, int, const std::string& message) {
  throw plait::Error(message);
}

// NOLINTNEXTLINE(readability-identifier-naming)
void LogMessageImpl(const std::string&, int, int level, const std::string& message) {
  constexpr int kWarning = 2;
  if (level == kWarning && first_warning.empty()) first_warning = message;
}

}  // namespace xgrammar

namespace plait {
namespace {

constexpr int64_t kCacheBytes = int64_t{512} << 20;

// Gives XGrammar's exceptions, and its warnings, as Error.
template <typename Work>
auto strictly(const Work& work) {
  first_warning.clear();
  try {
    auto result = work();
    if (!first_warning.empty())
      throw Error("it cannot be enforced in full (" + first_warning + ")");
    return result;
  } catch (const std::exception& error) {
    throw Error(error.what());
  }
}

}  // namespace

struct Grammar {
  xgrammar::CompiledGrammar compiled;
};

struct GrammarCompiler::Impl {
  Tokenizer tokenizer;
  int vocabulary;
  std::once_flag once;
  std::optional<xgrammar::GrammarCompiler> compiler;

  // Sorting the vocabulary takes a while, and many servers never need it.
  xgrammar::GrammarCompiler& get() {
    std::call_once(once, [this] {
      std::vector<std::string> tokens(vocabulary);
      for (int id = 0; id < vocabulary; ++id) {
        if (!tokenizer.is_special(id)) tokens[id] = tokenizer.token_bytes(id);
      }
      // Half of the cores are left to the step loop and the server.
      const int threads = std::clamp(usable_cores() / 2, 1, 8);
      compiler.emplace(xgrammar::TokenizerInfo(tokens, xgrammar::VocabType::RAW, vocabulary,
                                               std::vector<int32_t>{}),
                       threads, true, kCacheBytes);
    });
    return *compiler;
  }
};

GrammarCompiler::GrammarCompiler(Tokenizer tokenizer, int vocabulary)
    : impl_(std::make_unique<Impl>(std::move(tokenizer), vocabulary)) {}

GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const Grammar> GrammarCompiler::compile(const Json& format) const {
  check_schemas_in(format);
  const std::string tag = Json{{"type", "structural_tag"}, {"format", format}}.dump();
  // The cache would keep a grammar that drew a warning, so the tag is first read without it.
  strictly([&] { return xgrammar::Grammar::FromStructuralTag(tag); });
  return strictly(
      [&] { return std::make_shared<const Grammar>(impl_->get().CompileStructuralTag(tag)); });
}

Json GrammarCompiler::format_of_grammar(const std::string& text) {
  const bool ebnf = text.find("::=") != std::string::npos;
  return {{"type", "grammar"}, {"grammar", ebnf ? text : strictly([&] {
                                  return xgrammar::Grammar::FromLark(text).ToString();
                                })}};
}

struct GrammarWalk::Impl {
  xgrammar::GrammarMatcher matcher;
};

GrammarWalk::GrammarWalk(const Grammar& grammar, std::span<const int32_t> stop_tokens)
    : impl_(std::make_unique<Impl>(xgrammar::GrammarMatcher(
          grammar.compiled, std::vector(stop_tokens.begin(), stop_tokens.end())))) {}

GrammarWalk::~GrammarWalk() = default;

bool GrammarWalk::accept(int32_t token) { return impl_->matcher.AcceptToken(token); }

bool GrammarWalk::accept(const std::string& text) { return impl_->matcher.AcceptString(text); }

void GrammarWalk::roll_back(int count) { impl_->matcher.Rollback(count); }

void GrammarWalk::fill_mask(std::span<uint32_t> mask) {
  auto words = static_cast<int64_t>(mask.size());
  DLTensor tensor{.data = mask.data(),
                  .device = {kDLCPU, 0},
                  .ndim = 1,
                  .dtype = xgrammar::GetBitmaskDLType(),
                  .shape = &words};
  impl_->matcher.FillNextTokenBitmask(&tensor);
}

}  // namespace plait
