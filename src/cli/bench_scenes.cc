#include "cli/bench_scenes.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cctype>
#include <chrono>
#include <cmath>
#include <future>
#include <vector>

#include "base/format.h"
#include "base/hash.h"
#include "cli/vllm_flags.h"

namespace plait::bench {
namespace {

using Clock = std::chrono::steady_clock;
using Tokens = std::vector<int32_t>;

constexpr int kStreams = 32;

double milliseconds(Clock::duration time) {
  return std::chrono::duration<double, std::milli>(time).count();
}

void append_random(Tokens& tokens, int count, uint64_t key, const Subject& subject) {
  for (int i = 0; i < count; ++i) {
    tokens.push_back(static_cast<int32_t>(keyed_bits(key, i) % subject.model.info().vocabulary));
  }
}

struct Answer {
  Tokens tokens;
  Clock::time_point asked = Clock::now();
  std::vector<Clock::time_point> times;  // Of each token.
  int cached_tokens = 0;

  double first_token_ms() const { return milliseconds(times.front() - asked); }
};

struct Pending {
  RequestId id;
  std::future<void> begun;
  std::future<Answer> answer;
};

Pending ask(Engine& engine, Tokens prompt, int max_tokens, std::vector<int> boundaries = {}) {
  struct Progress {
    Answer answer;
    std::promise<void> begun;
    std::promise<Answer> ended;
  };
  const auto progress = std::make_shared<Progress>();
  const auto on_output = [progress](const Output& output) {
    Answer& answer = progress->answer;
    if (answer.tokens.empty()) progress->begun.set_value();
    if (output.token) {
      answer.tokens.push_back(*output.token);
      answer.times.push_back(Clock::now());
      answer.cached_tokens = output.cached_tokens;
    }
    if (output.finish == FinishReason::kError) {
      progress->ended.set_exception(
          std::make_exception_ptr(DeviceError(std::string(output.error))));
    } else if (output.finish) {
      progress->ended.set_value(std::move(answer));
    }
  };
  Pending pending{.begun = progress->begun.get_future(), .answer = progress->ended.get_future()};
  pending.id = engine.submit({.prompt = std::move(prompt),
                              .sampling = kSampling,
                              .max_tokens = max_tokens,
                              .on_output = on_output,
                              .boundaries = std::move(boundaries)});
  return pending;
}

// The size of the prompts' trie.
size_t distinct_tokens(std::vector<Tokens> prompts) {
  std::ranges::sort(prompts);
  size_t count = prompts.front().size();
  for (size_t i = 1; i < prompts.size(); ++i) {
    count += prompts[i].end() - std::ranges::mismatch(prompts[i], prompts[i - 1]).in1;
  }
  return count;
}

// As Qwen's templates do, a prompt ends in a header that opens the reasoning. A history without
// reasoning keeps only the start of that header.
std::vector<Tokens> converse(Engine& engine, const Subject& subject, int system_tokens,
                             uint64_t key, bool keeps_reasoning) {
  constexpr int kTurns = 20;
  constexpr int kHeader = 5;
  constexpr int kReasoningOpener = 2;
  const int turn_tokens = system_tokens / 10;
  const int answer_tokens = std::max(2, turn_tokens / 5);
  Tokens history;
  append_random(history, system_tokens, 0, subject);
  std::vector<Tokens> prompts;
  for (int turn = 0; turn < kTurns; ++turn) {
    const uint64_t turn_key = keyed_bits(key, turn);
    const int spread = static_cast<int>(turn_key % (turn_tokens / 5 + 1));
    append_random(history, 1 + turn_tokens * 7 / 10 + spread, turn_key, subject);
    const auto header = static_cast<int>(history.size());
    append_random(history, kHeader, 1, subject);
    prompts.push_back(history);
    const Tokens answer =
        ask(engine, history, answer_tokens, {system_tokens, header}).answer.get().tokens;
    if (!keeps_reasoning) history.resize(history.size() - kReasoningOpener);
    history.insert(history.end(), answer.begin() + (keeps_reasoning ? 0 : answer_tokens / 2),
                   answer.end());
  }
  return prompts;
}

std::string agent(const Subject& subject, int tokens) {
  std::string text =
      str("{} conversations of 20 turns, which share {} tokens and add about {} a turn\n", kStreams,
          tokens, tokens / 10);
  for (const bool keeps_reasoning : {true, false}) {
    std::atomic<size_t> prefilled = 0;
    Engine engine = subject.start_engine(
        [&](const StepRecord& step) { prefilled += step.shape.rows - step.shape.generating_rows; });
    const auto start = Clock::now();
    std::array<std::future<std::vector<Tokens>>, kStreams> clients;
    for (int i = 0; i < kStreams; ++i) {
      clients[i] = std::async(std::launch::async, converse, std::ref(engine), std::cref(subject),
                              tokens, i, keeps_reasoning);
    }
    std::vector<Tokens> prompts;
    for (auto& client : clients) std::ranges::move(client.get(), std::back_inserter(prompts));
    const double seconds = milliseconds(Clock::now() - start) / 1000;
    const size_t distinct = distinct_tokens(std::move(prompts));
    text +=
        str("  reasoning {}  prefilled {} of {} tokens, {:.3f} times the {} that no earlier "
            "prompt began with, in {:.1f} s\n",
            keeps_reasoning ? "kept   " : "dropped", prefilled.load(), engine.stats().prompt_tokens,
            1.0 * prefilled / distinct, distinct, seconds);
  }
  return text;
}

constexpr int kResumedTurns = 6;
constexpr int kAddedTokens = 200;

// The conversations take turns.
std::string time_turns(const Subject& subject, int tokens, int conversations) {
  Engine engine = subject.start_engine();
  std::vector<Tokens> histories(conversations);
  for (int i = 0; i < conversations; ++i) {
    append_random(histories[i], tokens, i, subject);
    ask(engine, histories[i], 1).answer.get();
  }
  std::vector<double> times;
  size_t most_computed = 0;
  for (int turn = 0; turn < kResumedTurns; ++turn) {
    Tokens& history = histories[turn % conversations];
    append_random(history, kAddedTokens, conversations + turn, subject);
    const Answer answer = ask(engine, history, 1).answer.get();
    times.push_back(answer.first_token_ms());
    most_computed = std::max(most_computed, history.size() - answer.cached_tokens);
  }
  std::ranges::sort(times);
  const size_t restored =
      engine.stats().restored_blocks * subject.model.state_layout().block_bytes();
  return str(
      "median {:.1f} ms, worst {:.1f} ms, with up to {} tokens computed{}\n",
      times[times.size() / 2], times.back(), most_computed,
      restored > 0 ? str(" and {} brought back", format_bytes(restored / kResumedTurns)) : "");
}

std::string resume(const Subject& subject, int tokens) {
  std::string text =
      str("The first token of {} turns that each add {} tokens to {}\n  cached       {}",
          kResumedTurns, kAddedTokens, tokens, time_turns(subject, tokens, 1));
  if (subject.backend.device().is_host() || subject.ranks != nullptr) return text;
  // The GPU has room for one of two conversations, so each turn must first evict the other.
  const StateLayout& layout = subject.model.state_layout();
  Subject cramped = subject;
  const int length = tokens + kResumedTurns * kAddedTokens + 1;
  const int blocks = ceil_div(length, kPageTokens) + 3 * layout.state_blocks();
  cramped.options.max_model_len = length;
  cramped.options.num_gpu_blocks_override = blocks;
  cramped.options.kv_offloading_size = std::ldexp(4.0 * blocks * layout.block_bytes(), -30);
  return text + "  on the host  " + time_turns(cramped, tokens, 2);
}

std::string mixed(const Subject& subject, int tokens) {
  constexpr int kInput = 512;
  Engine engine = subject.start_engine();
  const int count = std::min(kStreams, engine.limits().max_num_seqs - 1);
  std::vector<Pending> streams;
  for (int i = 0; i < count; ++i) {
    Tokens prompt;
    append_random(prompt, kInput, i, subject);
    streams.push_back(ask(engine, prompt, engine.limits().max_model_len - kInput));
  }
  for (const Pending& stream : streams) stream.begun.wait();
  Tokens prompt;
  append_random(prompt, tokens, count, subject);
  const Answer answer = ask(engine, prompt, 1).answer.get();
  for (const Pending& stream : streams) engine.cancel(stream.id);
  Clock::duration longest{};
  for (Pending& stream : streams) {
    const std::vector<Clock::time_point> times = stream.answer.get().times;
    for (size_t i = 1; i < times.size(); ++i) {
      if (times[i] > answer.asked) longest = std::max(longest, times[i] - times[i - 1]);
    }
  }
  return str(
      "A prompt of {} tokens, while {} streams decode\n  its first token  {:.0f} ms\n"
      "  the longest that a stream waited for a token  {:.1f} ms\n",
      tokens, count, answer.first_token_ms(), milliseconds(longest));
}

}  // namespace

std::optional<Scene> parse_scene(const std::string& text) {
  if (text.empty() || std::isalpha(static_cast<unsigned char>(text[0])) == 0) return std::nullopt;
  constexpr std::array<std::pair<std::string_view, Scene>, 3> kScenes{
      {{"agent", {agent, 10'000}}, {"resume", {resume, 100'000}}, {"mixed", {mixed, 100'000}}}};
  const size_t colon = text.find(':');
  for (const auto& [name, scene] : kScenes) {
    if (name != text.substr(0, colon)) continue;
    if (colon == std::string::npos) return scene;
    if (const auto tokens = parse_size(text.substr(colon + 1))) return Scene{scene.run, *tokens};
  }
  throw ConfigError(
      str("--workload '{}' is not STREAMS:IN:OUT, or one of agent, resume and mixed. A name may be "
          "followed by the length of its long prompt, as in resume:32k.",
          text));
}

}  // namespace plait::bench
