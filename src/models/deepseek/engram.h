// Engram: at the top of some layers, the streams take in what tables hold for the last few tokens.
#pragma once

#include <vector>

#include "models/deepseek/parts.h"

namespace plait::deepseek {

class Engram {
 public:
  Engram(const Parts& parts, Range layers);

  // Of the tables, which stay on the host.
  uint64_t table_bytes() const { return table_bytes_; }

  // Once in a pass, as early as it can be.
  void stage(const Pass& pass) const;
  void update(const Pass& pass, int table, Tensor streams) const;

 private:
  struct Layer {
    Matrix keys_and_value;
    const float* weights = nullptr;
  };

  void load_layer(const Parts& parts, const std::string& module, NgramTable& table);

  NgramLookup lookup_;  // With the tables of the stage's layers alone.
  int first_table_ = 0;
  std::vector<Layer> layers_;
  uint64_t table_bytes_ = 0;
  float epsilon_;
  bool rounds_;
};

}  // namespace plait::deepseek
