#include "cli/chat.h"

#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <utility>

#include "base/format.h"
#include "base/log.h"
#include "cli/signals.h"
#include "server/conversation.h"
#include "server/generation.h"
#include "server/status_error.h"

namespace plait {
namespace {

using Clock = std::chrono::steady_clock;

// A model's text must not steer the terminal.
std::string printable(std::string text) {
  std::erase_if(text, [](unsigned char c) { return c < ' ' && c != '\n' && c != '\t'; });
  return text;
}

// Answers go to standard output, and all else to standard error, so that it works in a pipe.
class Chat {
 public:
  Chat(const ServedModel& model, const ChatFlags& flags) : model_(model), flags_(flags) { clear(); }

  void clear() {
    history_ = {};
    if (!flags_.system_prompt.empty()) add(history_, "system", flags_.system_prompt);
  }

  // Throws RequestError, leaving the history as it was.
  void ask(const std::string& question) {
    Conversation next = history_;
    add(next, "user", question);
    GenerationRequest request{.sampling = model_.default_sampling(),
                              .default_max_tokens = flags_.max_tokens};
    prepare_answer(model_, next, request);
    if (flags_.temperature) request.sampling.temperature = *flags_.temperature;
    add(next, "assistant", print_answer(std::move(request)));
    history_ = std::move(next);
  }

 private:
  static void add(Conversation& conversation, const char* role, const std::string& text) {
    conversation.messages.push_back({{"role", role}, {"content", text}});
  }

  // Ctrl-C ends the answer where it is.
  std::string print_answer(GenerationRequest request) {
    SignalCatcher interrupt({SIGINT});
    Generation generation(model_, std::move(request), [&] { interrupt.wake(); });
    std::string answer;
    bool reasoned = false;
    std::string_view note = ", interrupted";
    Clock::time_point first_token;
    for (bool ended = false; !ended && interrupt.wait(std::chrono::seconds(1)) == 0;) {
      ended = generation.advance();
      for (const ChoiceUpdate& update : generation.take_updates()) {
        if (update.first) first_token = Clock::now();
        if (ended) note = update.ending->cause == Ending::Cause::kLength ? ", cut short" : "";
        for (const Part& part : update.parts) {
          if (part.kind == Part::kReasoning) {
            std::cerr << printable(part.text);
            reasoned = true;
            continue;
          }
          if (std::exchange(reasoned, false)) std::cerr << "\n[end of reasoning]\n";
          answer += part.text;
          std::cout << (isatty(STDOUT_FILENO) ? printable(part.text) : part.text) << std::flush;
        }
      }
    }
    std::cout << '\n' << std::flush;

    const int64_t tokens = generation.usage().completion_tokens;
    const double seconds = std::chrono::duration<double>(Clock::now() - first_token).count();
    const std::string rate = tokens > 1 ? str(", {:.1f} tokens/s", (tokens - 1) / seconds) : "";
    std::cerr << str("[{} tokens{}{}]\n", tokens, rate, note);
    return answer;
  }

  const ServedModel& model_;
  const ChatFlags& flags_;
  Conversation history_;
};

}  // namespace

int run_chat(const ModelFlags& model_flags, const ChatFlags& flags, Launch& launch) {
  const RunningModel model(model_flags, flags.requests, RunningModel::Needs::kChatTemplate, launch);
  Chat chat(model.served(), flags);

  const bool interactive = isatty(STDIN_FILENO) != 0;
  if (interactive) std::cerr << "\n/clear starts afresh, Ctrl-C ends an answer, Ctrl-D leaves.\n";
  int status = EXIT_SUCCESS;
  for (std::string line;;) {
    if (interactive) std::cerr << "\n> ";
    if (!std::getline(std::cin, line) || line == "/exit" || line == "/quit") break;
    try {
      if (line == "/clear") {
        chat.clear();
      } else if (!line.empty()) {
        chat.ask(line);
      }
    } catch (const StatusError&) {
      throw;  // The engine is gone.
    } catch (const RequestError& error) {
      log_error("{} The line was dropped; /clear empties the history.", error.what());
      if (!interactive) status = EXIT_FAILURE;
    }
  }
  if (interactive) std::cerr << '\n';
  return status;
}

}  // namespace plait
