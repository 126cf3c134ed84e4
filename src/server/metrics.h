// Prometheus metrics, under vLLM's names. Any thread may call any method.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "engine/engine.h"

namespace plait {

// One answer that has ended. Times are seconds since the request arrived.
struct AnswerRecord {
  std::string_view finish_reason;  // stop or length
  int64_t prompt_tokens = 0;
  int64_t generated_tokens = 0;
  double admitted = 0;
  double first_token = 0;
  double last_token = 0;
};

class Metrics {
 public:
  Metrics(const std::string& model_name, const Engine& engine);
  ~Metrics();

  void on_first_token(double seconds_since_arrival);
  void on_later_token(double seconds_since_last);
  void on_end(const AnswerRecord& record);
  void on_abort();

  // In Prometheus's text format.
  std::string render() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace plait
