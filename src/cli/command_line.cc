#include "cli/command_line.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "base/error.h"
#include "base/format.h"
#include "base/json.h"
#include "base/log.h"
#include "base/path.h"
#include "cli/flag_forms.h"
#include "cli/flag_group.h"
#include "cli/vllm_flags.h"

namespace plait {
namespace {

using namespace declaring;

Setter size(std::optional<int>& target, bool may_be_auto = false) {
  return [&target, may_be_auto](const std::string& value) {
    target = parse_size(value);
    if (target || (may_be_auto && (value == "auto" || value == "-1"))) return;
    throw Error(str("a positive size such as 4096, 32k or 32K{}", may_be_auto ? ", or auto" : ""));
  };
}

Setter path(std::string& target) {
  return [&target](const std::string& value) { target = expand_home(value); };
}

Setter json_list(std::vector<std::string>& target) {
  return [&target](const std::string& value) {
    try {
      target = parse_json(value).get<std::vector<std::string>>();
    } catch (const std::exception&) {
      throw Error(R"(a JSON list such as '["https://example.com"]')");
    }
  };
}

void add_parallel_flags(CLI::App& app, ParallelFlags& flags) {
  Layout& layout = flags.layout;
  const auto count = [](int& target) { return number(target, 1, kMostRanks); };
  FlagGroup group(app, "Device");
  group.value("--tensor-parallel-size", "N", "Devices that split each layer. See docs/parallel.md",
              count(layout.tensor));
  group.value("--pipeline-parallel-size", "N", "Stages that split the layers",
              count(layout.pipeline));
  group.value("--data-parallel-size", "N", "Replicas of all that", count(layout.data));

  FlagGroup more(app, "");
  more.toggle("--enable-expert-parallel", "", layout.whole_experts);
  more.value("--decode-context-parallel-size", "N", "", count(layout.context));
  more.value("--nnodes", "N", "", count(flags.nodes));
  more.value("--cp-kv-cache-interleave-size", "N", "", count(layout.interleave));
  more.value("--node-rank", "N", "", number(flags.node, 0, kMostRanks));
  more.value("--master-addr", "ADDRESS", "",
             [&flags](const std::string& value) { flags.master_address = value; });
  more.value("--master-port", "PORT", "", number(flags.master_port, 0, 65535));
  more.toggle("--headless", "", flags.headless);
  more.value("--ranks-per-gpu", "N", "", count(flags.ranks_per_gpu));
  more.value("--child-rank", "N", "", number(flags.child, 1, kMostRanks));
}

void add_model_flags(CLI::App& app, ModelFlags& flags) {
  FlagGroup model(app, "Model");
  model.value("MODEL", "", "A Hugging Face name, or a folder. Default: Qwen/Qwen3.5-0.8B",
              text(flags.model));
  FlagGroup(app, "").value("--model", "MODEL", "", [&app, &flags](const std::string& value) {
    if (app.count("MODEL") == 0) flags.model = value;
  });
  // to_plain_flags has dealt with it, so this is for the help.
  model.value("--config", "FILE", "YAML with more flags, which those given here beat",
              [](const std::string&) { throw Error("one file"); });
  model.value("--revision", "NAME", "A branch, tag or commit on the hub", text(flags.revision));
  model.value("--load-format", "FORMAT", "auto, safetensors, or dummy for random weights",
              choice(flags.load_format, {{"auto", LoadFormat::kAuto},
                                         {"safetensors", LoadFormat::kAuto},
                                         {"dummy", LoadFormat::kDummy}}));
  model.value("--kv-cache-dtype", "TYPE", "auto (the model's own), bfloat16 or fp8",
              choice(flags.state.cache, {{"auto", std::nullopt},
                                         {"bfloat16", DType::kBF16},
                                         {"fp8", DType::kF8E4M3},
                                         {"fp8_e4m3", DType::kF8E4M3},
                                         {"fp8_ds_mla", DType::kF8E4M3}}));
  FlagGroup(app, "").value(
      "--dtype", "TYPE", "",
      choice(flags.formats.activations,
             {{"auto", DType::kBF16}, {"bfloat16", DType::kBF16}, {"float32", DType::kF32}}));
  model.value("--mamba-ssm-cache-dtype", "TYPE",
              "Of recurrent state: auto (float32), bfloat16 or float16",
              choice(flags.state.recurrent, {{"auto", DType::kF32},
                                             {"float32", DType::kF32},
                                             {"bfloat16", DType::kBF16},
                                             {"float16", DType::kF16}}));
  model.value("--hf-overrides", "JSON", "Merged into config.json", text(flags.hf_overrides));
  model.value("--quantization", "NAME", "fp8 or int8 quantise a BF16 checkpoint at load",
              text(flags.formats.quantization));
  model.toggle("--requantize", "Let them convert a quantised one too", flags.formats.requantize);
  model.value("--activation-dtype", "TYPE", "auto, or bfloat16 not to quantise activations",
              choice(flags.formats.bf16_activations, {{"auto", false}, {"bfloat16", true}}));
  model.value("--speculative-config", "JSON",
              "A drafter. Default: built-in, unless --no-speculation",
              text(flags.speculation.config));
  app.add_flag("--no-speculation", flags.speculation.off)->group("");

  FlagGroup device(app, "Device");
  device.value("--device", "NAME", "auto, cpu, cuda, xpu, or reference (slow, in FP64)",
               choice(flags.device, {{"auto", DeviceChoice::kAuto},
                                     {"cpu", DeviceChoice::kCpu},
                                     {"cuda", DeviceChoice::kCuda},
                                     {"xpu", DeviceChoice::kXpu},
                                     {"reference", DeviceChoice::kReference}}));
  device.value("--threads", "N", "For the CPU. Default: every core",
               number(flags.threads, 1, 1024));
  FlagGroup(app, "").toggle("--portable-kernels", "", flags.portable_kernels);
  add_parallel_flags(app, flags.parallel);

  EngineOptions& options = flags.engine;
  FlagGroup engine(app, "Engine (the defaults fit the machine)");
  engine.value("--max-model-len", "SIZE", "Tokens of a prompt and its answer together",
               size(options.max_model_len, true));
  engine.value("--max-num-seqs", "SIZE", "Sequences that run at once", size(options.max_num_seqs));
  engine.value("--max-num-batched-tokens", "SIZE", "Tokens in a step",
               size(options.max_num_batched_tokens));
  engine.value("--gpu-memory-utilization", "SHARE", "Of the device's memory. Default: 0.92",
               number(options.gpu_memory_utilization, 0.0, 1.0));
  engine.value("--num-gpu-blocks-override", "SIZE", "The cache's size in blocks",
               size(options.num_gpu_blocks_override));
  engine.toggle("--enable-prefix-caching", "Reuse what earlier prompts computed. Default: on",
                options.enable_prefix_caching);
  engine.value("--kv-offloading-size", "GIB", "Host memory for prefixes that the GPU evicts",
               number(options.kv_offloading_size, 0.0, 1e6));
  engine.value("--step-timeout", "SECONDS",
               "A longer step is a fault. Default: 60, or 1800 on a CPU",
               number(options.step_timeout, 0.001, 1e6));
  engine.toggle("--enforce-eager", "Do not replay decode steps from graphs", options.enforce_eager);
  engine.value("--seed", "N", "For requests that bring none",
               number(options.seed, uint64_t{0}, std::numeric_limits<uint64_t>::max()));
}

// A flag that only refines another would be ignored without it.
void check_watch_flags(const CLI::App& app, const WatchFlags& flags) {
  const bool timeline = !flags.timing.file.empty() || !flags.timing.folder.empty();
  for (const auto& [main, given] : {std::pair{"--trace", flags.trace.writes()},
                                    {"--timeline", timeline},
                                    {"--log-step-timing", flags.timing.logs}}) {
    for (const CLI::Option* option : app.get_options()) {
      const std::string name = "--" + option->get_single_name();
      if (given || option->count() == 0 || !name.starts_with(str("{}-", main))) continue;
      throw ConfigError(str("{} has no effect without {}. Add that, or drop it.", name, main));
    }
  }
  if (flags.trace.writes() && flags.trace.file == flags.timing.file)
    throw ConfigError("--trace and --timeline name one file. Give each its own.");
}

FlagGroup add_request_flags(CLI::App& app, RequestFlags& flags) {
  FlagGroup group(app, "Requests");
  group.value("--tokenizer", "MODEL", "Take the tokenizer and template from here",
              text(flags.tokenizer));
  group.value("--tokenizer-mode", "MODE", "auto, hf, or deepseek_v41 for that family's prompts",
              choice(flags.tokenizer_mode, {{"auto", TokenizerMode::kAuto},
                                            {"hf", TokenizerMode::kHf},
                                            {"deepseek_v41", TokenizerMode::kDeepSeekV41}}));
  group.value("--chat-template", "TEMPLATE", "A Jinja file, or the text itself",
              text(flags.chat_template));
  group.value("--default-chat-template-kwargs", "JSON", "Variables for the template",
              text(flags.default_chat_template_kwargs));
  group.value("--generation-config", "SOURCE",
              "Sampling defaults: auto, vllm (neutral) or a folder", text(flags.generation_config));
  group.value("--override-generation-config", "JSON", "Sampling defaults that beat those",
              text(flags.override_generation_config));
  group.value("--reasoning-parser", "NAME",
              "qwen3, deepseek_r1, deepseek_v41 or none. Default: by the template",
              choice(flags.reasoning_parser, {{"qwen3", ReasoningFormat::kQwen3},
                                              {"deepseek_r1", ReasoningFormat::kDeepSeekR1},
                                              {"deepseek_v41", ReasoningFormat::kDeepSeekV41},
                                              {"none", ReasoningFormat::kNone}}));
  return group;
}

void add_api_flags(CLI::App& app, RequestFlags& flags, EngineOptions& engine) {
  FlagGroup group = add_request_flags(app, flags);
  FlagGroup(app, "").value("--reasoning-config", "JSON", "", text(flags.reasoning_config));
  group.value("--tool-call-parser", "NAME",
              "qwen3_xml, hermes, llama3_json, deepseek_v41 or none. Default: likewise",
              choice(flags.tool_call_parser, {{"qwen3_xml", ToolFormat::kQwenXml},
                                              {"qwen3_coder", ToolFormat::kQwenXml},
                                              {"hermes", ToolFormat::kHermes},
                                              {"llama3_json", ToolFormat::kLlamaJson},
                                              {"deepseek_v41", ToolFormat::kDsml},
                                              {"none", ToolFormat::kNone}}));
  group.toggle("--exclude-tools-when-tool-choice-none", "Then hide them from the model",
               flags.api.exclude_tools_when_tool_choice_none);
  group.toggle("--trust-request-chat-template", "Let a request bring its own",
               flags.api.trust_request_chat_template);
  group.toggle("--skip-tokenizer-init", "Take and give only token ids", flags.skip_tokenizer_init);
  group.value("--max-logprobs", "N", "Most logprobs for each token. Default: 20",
              number(flags.api.max_logprobs, 0, kMaxTopLogprobs));
  group.value(
      "--logprobs-mode", "MODE", "raw_ or processed_, then logprobs or logits",
      choice(engine.logprobs_mode, {{"raw_logprobs", LogprobsMode::kRawLogprobs},
                                    {"raw_logits", LogprobsMode::kRawLogits},
                                    {"processed_logprobs", LogprobsMode::kProcessedLogprobs},
                                    {"processed_logits", LogprobsMode::kProcessedLogits}}));
  group.toggle("--enable-prompt-tokens-details", "Report cached tokens",
               flags.api.enable_prompt_tokens_details);
  group.toggle("--enable-force-include-usage", "Put usage in every event",
               flags.api.enable_force_include_usage);
  group.value("--runner", "NAME", "auto, generate, or pooling for embeddings",
              choice(flags.task.runner, {{"auto", RunnerChoice::kAuto},
                                         {"generate", RunnerChoice::kGenerate},
                                         {"pooling", RunnerChoice::kPooling}}));
  group.value("--pooler-config", "JSON", R"({"pooling_type": "LAST"} or "MEAN")",
              text(flags.task.pooler_config));
  FlagGroup(app, "").value("--grammar-timeout", "SECONDS", "",
                           number(flags.api.grammar_timeout, 0.01, 1e6));
}

void add_model_names(FlagGroup& group, RequestFlags& flags) {
  group
      .list("--served-model-name", "NAME", "Names that requests may use. Default: MODEL",
            flags.served_model_names)
      ->expected(1, -1)
      ->allow_extra_args();
}

// Rare, and so not in the help.
void add_connection_flags(CLI::App& app, http::ServerOptions& options) {
  const auto file = [](std::string& target) -> Setter {
    return [&target](const std::string& value) {
      if (value.empty()) throw Error("a file");  // An unset variable must not turn TLS off.
      path(target)(value);
    };
  };
  const auto seconds = [](std::chrono::milliseconds& target) -> Setter {
    return [&target](const std::string& value) {
      double count = 0;
      number(count, 0.01, 1e6)(value);
      target = std::chrono::milliseconds(std::llround(1000 * count));
    };
  };
  FlagGroup hidden(app, "");
  hidden.value("--ssl-certfile", "FILE", "", file(options.certificate_file));
  hidden.value("--ssl-keyfile", "FILE", "", file(options.key_file));
  hidden.value("--max-connections", "N", "", number(options.max_connections, 1, kMaxInt));
  hidden.value("--receive-timeout", "SECONDS", "", seconds(options.receive_timeout));
  hidden.value("--idle-timeout", "SECONDS", "", seconds(options.idle_timeout));
  hidden.value("--max-body-size", "SIZE", "", [&options](const std::string& value) {
    std::optional<int> bytes;
    size(bytes)(value);
    options.max_body_bytes = *bytes;
  });
}

void add_serve_flags(CLI::App& app, ServeFlags& flags, EngineOptions& engine) {
  add_api_flags(app, flags.requests, engine);
  FlagGroup server(app, "Server");
  server.value("--host", "ADDRESS", "Default: 127.0.0.1. 0.0.0.0 is open to the network",
               text(flags.http.host));
  server.value("--port", "PORT", "Default: 8000. 0 takes a free one",
               number(flags.http.port, 0, 65535));
  add_model_names(server, flags.requests);
  server
      .list("--api-key", "KEY", "Requests need one of these. Default: VLLM_API_KEY",
            flags.access.api_keys)
      ->expected(1, -1)
      ->allow_extra_args();
  server.value("--scheduling-policy", "NAME", "fcfs, or priority to obey each request's",
               choice(engine.scheduling_policy, {{"fcfs", SchedulingPolicy::kFcfs},
                                                 {"priority", SchedulingPolicy::kPriority}}));
  server.value("--max-num-queued-reqs", "SIZE",
               "Waiting or running; more get 429. Default: seqs + 4096",
               size(engine.max_num_queued_reqs));
  server.value("--allowed-origins", "JSON", R"(For CORS. Default: ["*"])",
               json_list(flags.access.allowed_origins));
  server.value("--root-path", "PATH", "A proxy's prefix, which paths may keep",
               text(flags.root_path));
  server.value("--sse-keep-alive-interval", "SECONDS", "Send a comment on a silent stream",
               number(flags.http.keep_alive_seconds, 0.0, 3600.0));
  server.value("--shutdown-timeout", "SECONDS", "For requests to finish after SIGTERM. Default: 25",
               number(flags.shutdown_timeout_s, 0, kMaxInt));
  server.toggle("--disable-log-stats", "Do not log rates every 10 s", flags.log_stats, false);
  add_connection_flags(app, flags.http);
  app.footer("docs/flags.md has --ssl-certfile, --trace, the limits, and vLLM's other flags.");
}

void add_batch_flags(CLI::App& app, BatchFlags& flags, EngineOptions& engine) {
  add_api_flags(app, flags.requests, engine);
  FlagGroup batch(app, "Batch");
  batch.value("-i,--input-file", "FILE", "Requests, in OpenAI's batch format",
              path(flags.input_file));
  batch.value("-o,--output-file", "FILE", "Results. FILE.progress lets a run resume",
              path(flags.output_file));
  add_model_names(batch, flags.requests);
  batch.value("--max-num-queued-reqs", "SIZE", "Answers that are under way at once",
              size(engine.max_num_queued_reqs));
  batch.toggle("--disable-log-stats", "Do not log progress every 5 s", flags.log_stats, false);
}

void add_chat_flags(CLI::App& app, ChatFlags& flags) {
  add_request_flags(app, flags.requests);
  FlagGroup chat(app, "Chat");
  chat.value("--system-prompt", "TEXT", "Opens the conversation", text(flags.system_prompt));
  chat.value("--temperature", "T", "0 is greedy. Default: the model's",
             number(flags.temperature, 0.0F, 2.0F));
  chat.value("--max-tokens", "SIZE", "Of each answer", size(flags.max_tokens));
}

void add_bench_flags(CLI::App& app, BenchOptions& options) {
  FlagGroup bench(app, "Bench");
  bench.list("--workload", "STREAMS:IN:OUT", "Or agent, resume or mixed. May be repeated",
             options.workloads);
  bench.toggle("--profile", "Also time each op", options.profile);
  // Accepted for the sake of vLLM's launch lines.
  FlagGroup(app, "").value("--tokenizer-mode", "MODE", "", [](const std::string& mode) {
    if (mode != "auto" && mode != "hf") throw Error("auto or hf here, since bench has no text");
  });
}

void add_check_flags(CLI::App& app, CheckFlags& flags) {
  FlagGroup check(app, "Check");
  check.value("--tolerance", "SHARE", "Against the CPU. Default: 0.25",
              number(flags.tolerance, 0.0, 2.0));
  check.toggle("--skip-cpu", "Do not load the model a second time, on the CPU", flags.against_cpu,
               false);
}

CLI::App& add_trace_commands(CLI::App& app, DiffFlags& diff, ExpertsFlags& experts,
                             ReplayFlags& replay) {
  CLI::App& trace = *app.add_subcommand("trace", "Compare, replay or sum up the files of --trace");
  trace.require_subcommand(1);
  const auto file = [](CLI::App& command, const char* name, const char* help, std::string& target) {
    FlagGroup(command, "Traces").value(name, "", help, text(target));
    command.get_option(name)->required();
  };
  const auto tolerance = [](CLI::App& command, std::optional<double>& target) {
    FlagGroup(command, "Traces")
        .value("--tolerance", "SHARE",
               "For other devices or layouts, such as 0.25. Default: equal bits",
               number(target, 0.0, 2.0));
  };
  CLI::App& differ = *trace.add_subcommand("diff", "Show where two traces first part");
  file(differ, "A", "A trace", diff.a);
  file(differ, "B", "Another", diff.b);
  tolerance(differ, diff.tolerance);
  file(*trace.add_subcommand("experts", "Show the load of each layer's experts"), "FILE", "A trace",
       experts.file);
  CLI::App& replayer = *trace.add_subcommand(
      "replay", "Run a trace's steps again, and compare. Other flags follow FILE");
  file(replayer, "FILE", "A trace. Its model and layout are the defaults", replay.file);
  tolerance(replayer, replay.tolerance);
  return replayer;
}

// Those that are given come later, and so win.
std::vector<std::string> with_recorded_arguments(std::vector<std::string> arguments) {
  if (arguments.size() < 3 || arguments[0] != "trace" || arguments[1] != "replay") return arguments;
  if (arguments[2] == "--help" || arguments[2] == "-h") return arguments;
  if (arguments[2].starts_with("-"))
    throw ConfigError("Name the trace first: plait trace replay FILE [FLAG...].");
  const std::vector<std::string> recorded = recorded_arguments(arguments[2]);
  arguments.insert(arguments.begin() + 3, recorded.begin(), recorded.end());
  return arguments;
}

// The innermost that was named.
const CLI::App& chosen_command(const CLI::App& app) {
  return app.get_subcommands().empty() ? app : chosen_command(*app.get_subcommands().front());
}

std::string full_name(const CLI::App& app) {
  return (app.get_parent() != nullptr ? full_name(*app.get_parent()) + ' ' : "") + app.get_name();
}

void check_tokenizer_flags(const RequestFlags& flags) {
  if (flags.tokenizer_mode == TokenizerMode::kDeepSeekV41 &&
      (flags.skip_tokenizer_init || !flags.chat_template.empty())) {
    throw ConfigError(
        str("{} leaves no use for --tokenizer-mode deepseek_v41. Drop one or the other.",
            flags.skip_tokenizer_init ? "--skip-tokenizer-init" : "--chat-template"));
  }
  if (!flags.skip_tokenizer_init) return;
  if (!flags.tokenizer.empty() || !flags.chat_template.empty() ||
      !flags.default_chat_template_kwargs.empty()) {
    throw ConfigError(
        "--skip-tokenizer-init leaves no use for --tokenizer, --chat-template or "
        "--default-chat-template-kwargs. Drop one or the other.");
  }
}

void refuse_unknown_flag(const CLI::App& app) {
  for (const std::string& argument : app.remaining()) {
    if (!argument.starts_with("--")) continue;
    std::vector<std::string> names = screened_flag_names();
    for (const CLI::Option* option : app.get_options()) names.push_back(option->get_name());
    const std::string flag = argument.substr(0, argument.find('='));
    const std::string nearest = nearest_name(flag, names);
    throw ConfigError(str("There is no flag {}. {}See `{} --help`.", flag,
                          nearest.empty() ? "" : str("Did you mean {}? ", nearest),
                          full_name(app)));
  }
}

}  // namespace

std::optional<Command> parse_command_line(const std::vector<std::string>& arguments) {
  ModelFlags model;
  ServeFlags serve;
  ChatFlags chat;
  BenchOptions bench;
  CheckFlags check;
  DiffFlags diff;
  ExpertsFlags experts;
  ReplayFlags replay;
  std::optional<std::string> profiler_config;
  BatchFlags batch;

  CLI::App app("An inference server for hybrid language models.", "plait");
  app.set_version_flag("--version", "plait " PLAIT_VERSION);
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(46);
  app.get_formatter()->right_column_width(100);
  const auto subcommand = [&](const char* name, const char* help) -> CLI::App& {
    CLI::App& added = *app.add_subcommand(name, help);
    add_model_flags(added, model);
    return added;
  };
  CLI::App& server = subcommand("serve", "Serve a model over OpenAI's and Anthropic's APIs");
  add_serve_flags(server, serve, model.engine);
  add_watch_flags(server, model.watch);
  FlagGroup(server, "").value("--profiler-config", "JSON", "", [&](const std::string& value) {
    profiler_config = value;
  });
  CLI::App& chatter = subcommand("chat", "Talk to a model in the terminal");
  add_chat_flags(chatter, chat);
  add_watch_flags(chatter, model.watch);
  CLI::App& batcher = subcommand("run-batch", "Answer a file of requests");
  add_batch_flags(batcher, batch, model.engine);
  add_watch_flags(batcher, model.watch);
  CLI::App& bencher = subcommand("bench", "Measure prefill and decode rates");
  add_bench_flags(bencher, bench);
  add_timing_flags(bencher, model.watch.timing);
  CLI::App& checker =
      subcommand("check", "Test that a model gives the same bits here, however it is run");
  add_check_flags(checker, check);
  CLI::App& replayer = add_trace_commands(app, diff, experts, replay);
  add_model_flags(replayer, model);
  add_trace_flags(replayer, model.watch.trace);

  ScreenedArguments screened =
      screen_vllm_flags(with_recorded_arguments(to_plain_flags(arguments)));
  if (arguments.empty()) screened.arguments = {"--help"};
  std::ranges::reverse(screened.arguments);  // CLI11 takes them from the back.
  try {
    app.parse(screened.arguments);
    if (app.get_subcommands().empty()) throw CLI::RequiredError("A subcommand");
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    const CLI::App& chosen = chosen_command(app);
    if (&chosen != &app) refuse_unknown_flag(chosen);
    throw ConfigError(str("{}. See `{} --help`.", error.what(), full_name(chosen)));
  }
  const CLI::App& chosen = chosen_command(app);
  if (profiler_config) {
    const std::string notice = read_profiler_config(*profiler_config, model.watch.timing);
    if (!notice.empty()) screened.notices.push_back(notice);
  }
  check_watch_flags(chosen, model.watch);
  check_tokenizer_flags(serve.requests);
  check_tokenizer_flags(batch.requests);
  if (model.parallel.layout.whole_experts && model.parallel.layout.tensor == 1) {
    screened.notices.emplace_back(
        "--enable-expert-parallel has no effect without a --tensor-parallel-size above 1.");
  }
  if (model.parallel.child) screened.notices.clear();  // Its parent has given them.
  for (const std::string& notice : screened.notices) log_warning("{}", notice);

  if (&chosen == &server) return Command{model, serve};
  if (&chosen == &batcher) return Command{model, batch};
  if (&chosen == &bencher) return Command{model, bench};
  if (chosen.get_name() == "diff") return Command{model, diff};
  if (chosen.get_name() == "experts") return Command{model, experts};
  if (&chosen != &chatter && !model.watch.trace.writes())
    model.watch.trace.file = trace::kFileToCome;
  model.watch.forced = &chosen == &replayer;
  if (&chosen == &replayer) return Command{model, replay};
  if (&chosen == &checker) {
    model.watch.trace.check_finite = model.speculation.or_look_up = true;
    return Command{model, check};
  }
  model.engine.max_num_seqs = model.engine.max_num_seqs.value_or(1);
  return Command{model, chat};
}

}  // namespace plait
