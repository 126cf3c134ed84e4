#include "server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <cmath>
#include <numeric>
#include <vector>

namespace plait {
namespace {

using prometheus::MetricFamily;
using prometheus::MetricType;

// 1, 2, 5, 10, 20, … times `least`, up to `most`.
std::vector<double> buckets(double least, double most) {
  std::vector<double> bounds;
  for (int decade = 0; least * std::pow(10, decade) <= most; ++decade) {
    for (const double step : {1, 2, 5}) bounds.push_back(step * std::pow(10, decade) / (1 / least));
  }
  return bounds;
}

}  // namespace

struct Metrics::Impl {
  const Engine& engine;
  prometheus::Labels labels;
  prometheus::Registry registry{};

  prometheus::Histogram& histogram(const std::string& name, const std::string& help,
                                   const std::vector<double>& bounds) {
    return prometheus::BuildHistogram()
        .Name("vllm:" + name)
        .Help(help)
        .Register(registry)
        .Add(labels, bounds);
  }
  prometheus::Histogram& seconds(const std::string& name, const std::string& help) {
    return histogram(name + "_seconds", help, buckets(0.001, 1000));
  }
  prometheus::Histogram& tokens(const std::string& name, const std::string& help) {
    return histogram(name + "_tokens", help, buckets(1, engine.limits().max_model_len));
  }

  prometheus::Histogram& first_token =
      seconds("time_to_first_token", "From arrival to the first token.");
  prometheus::Histogram& inter_token =
      seconds("inter_token_latency", "From one token to the next.");
  prometheus::Histogram& end_to_end = seconds("e2e_request_latency", "From arrival to the end.");
  prometheus::Histogram& per_token =
      seconds("request_time_per_output_token", "An answer's mean time between tokens.");
  prometheus::Histogram& queue = seconds("request_queue_time", "From arrival to the first step.");
  prometheus::Histogram& prefill =
      seconds("request_prefill_time", "From the first step to the first token.");
  prometheus::Histogram& decode =
      seconds("request_decode_time", "From the first token to the last.");
  prometheus::Histogram& inference =
      seconds("request_inference_time", "From the first step to the last token.");
  prometheus::Histogram& prompt_tokens = tokens("request_prompt", "The length of a prompt.");
  prometheus::Histogram& generated_tokens =
      tokens("request_generation", "The length of an answer.");
  prometheus::Family<prometheus::Counter>& endings = prometheus::BuildCounter()
                                                         .Name("vllm:request_success_total")
                                                         .Help("Answers that have ended.")
                                                         .Register(registry);

  prometheus::Counter& ending(std::string_view reason) {
    prometheus::Labels all = labels;
    all["finished_reason"] = reason;
    return endings.Add(all);
  }

  // The engine keeps these itself, so they are only read, at each scrape.
  MetricFamily reading(MetricType type, const std::string& name, const std::string& help,
                       double value = 0) const {
    prometheus::ClientMetric metric{.counter = {value}, .gauge = {value}};
    for (const auto& [key, text] : labels) metric.label.push_back({key, text});
    return {"vllm:" + name, help, type, {metric}};
  }

  MetricFamily accepted_by_position(const EngineStats& stats) const {
    MetricFamily family =
        reading(MetricType::Counter, "spec_decode_num_accepted_tokens_per_pos_total",
                "Accepted drafts, by their place in the round.");
    family.metric.resize(engine.limits().most_drafts, prometheus::ClientMetric(family.metric[0]));
    for (size_t i = 0; i < family.metric.size(); ++i) {
      family.metric[i].label.push_back({"position", std::to_string(i)});
      family.metric[i].counter = {static_cast<double>(stats.accepted_drafts[i])};
    }
    return family;
  }

  MetricFamily step_sizes(const EngineStats& stats) const {
    MetricFamily family =
        reading(MetricType::Histogram, "iteration_tokens_total", "The tokens of a step.");
    auto& histogram = family.metric[0].histogram;
    histogram.sample_sum = static_cast<double>(stats.rows);
    for (int i = 0; (1 << i) < 2 * engine.limits().max_num_batched_tokens; ++i) {
      histogram.sample_count += stats.steps_by_rows[i];
      histogram.bucket.push_back({histogram.sample_count, std::ldexp(1, i)});
    }
    return family;
  }
};

Metrics::Metrics(const std::string& model_name, const Engine& engine)
    : impl_(std::make_unique<Impl>(
          engine, prometheus::Labels{{"model_name", model_name}, {"engine", "0"}})) {
  for (const std::string_view reason : {"stop", "length", "abort"}) impl_->ending(reason);
}

Metrics::~Metrics() = default;

void Metrics::on_first_token(double seconds_since_arrival) {
  impl_->first_token.Observe(seconds_since_arrival);
}

void Metrics::on_later_token(double seconds_since_last) {
  impl_->inter_token.Observe(seconds_since_last);
}

void Metrics::on_abort() { impl_->ending("abort").Increment(); }

void Metrics::on_end(const AnswerRecord& record) {
  const double decode = record.last_token - record.first_token;
  impl_->ending(record.finish_reason).Increment();
  impl_->end_to_end.Observe(record.last_token);
  impl_->queue.Observe(record.admitted);
  impl_->prefill.Observe(record.first_token - record.admitted);
  impl_->decode.Observe(decode);
  impl_->inference.Observe(record.last_token - record.admitted);
  if (record.generated_tokens > 1) impl_->per_token.Observe(decode / (record.generated_tokens - 1));
  impl_->prompt_tokens.Observe(record.prompt_tokens);
  impl_->generated_tokens.Observe(record.generated_tokens);
}

std::string Metrics::render() const {
  const EngineStats stats = impl_->engine.stats();
  const int blocks = impl_->engine.memory().blocks * impl_->engine.limits().replicas;
  std::vector<MetricFamily> families = impl_->registry.Collect();
  const auto gauge = [&](const char* name, const char* help, double value) {
    families.push_back(impl_->reading(MetricType::Gauge, name, help, value));
  };
  const auto counter = [&](const std::string& name, const char* help, double value) {
    families.push_back(impl_->reading(MetricType::Counter, name + "_total", help, value));
  };
  gauge("num_requests_running", "Sequences that hold state on the device.", stats.running);
  gauge("num_requests_waiting", "Sequences in the queue.", stats.waiting);
  gauge("kv_cache_usage_perc", "The share of the cache that running sequences use, from 0 to 1.",
        1.0 * stats.used_blocks / blocks);
  gauge("cache_config_info", "The cache's size, in its labels.", 1);
  auto& size = families.back().metric[0].label;
  size.push_back({"block_size", std::to_string(kPageTokens)});
  size.push_back({"num_gpu_blocks", std::to_string(blocks)});
  counter("prompt_tokens", "Tokens of prompts.", stats.prompt_tokens);
  counter("generation_tokens", "Tokens generated.", stats.generated_tokens);
  counter("num_preemptions", "Sequences put back in the queue for lack of cache.",
          stats.preemptions);
  counter("prefix_cache_queries", "Tokens of prompts that were looked up.", stats.prompt_tokens);
  counter("prefix_cache_hits", "Of those, the ones that were found.", stats.cached_tokens);
  counter("prompt_tokens_cached", "Tokens of prompts that were not computed.", stats.cached_tokens);
  gauge("prefix_cache_usage_perc", "The share of the cache that holds prefixes for later.",
        1.0 * stats.cached_blocks / blocks);
  if (const int host_blocks = impl_->engine.memory().host_blocks; host_blocks > 0) {
    gauge("cpu_cache_usage_perc", "The share of the host's cache in use.",
          1.0 * stats.offloaded_blocks / host_blocks);
  }
  if (impl_->engine.limits().most_drafts > 0) {
    const auto& accepted = stats.accepted_drafts;
    counter("spec_decode_num_drafts", "Rounds of drafts, each of one sequence.",
            stats.draft_rounds);
    counter("spec_decode_num_draft_tokens", "Tokens drafted.", stats.drafts);
    counter("spec_decode_num_accepted_tokens", "Of those, the ones that were accepted.",
            std::reduce(accepted.begin(), accepted.end()));
    families.push_back(impl_->accepted_by_position(stats));
  }
  families.push_back(impl_->step_sizes(stats));
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace plait
