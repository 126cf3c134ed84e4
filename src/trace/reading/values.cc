#include "trace/reading/values.h"

#include <algorithm>

#include "trace/values/op_outputs.h"

namespace plait::trace {
namespace {

class Collector {
 public:
  Collector(TraceReader& reader, Texts& texts, bool whole)
      : reader_(reader), texts_(texts), whole_(whole) {}

  std::vector<RequestValues> collect() {
    reader_.read([this](const std::string& type, const Json& record) {
      if (type == "request") add_request(record);
      if (type == "step") add_step(record);
      if (type == "op") add_op(record);
    });
    for (RequestValues& request : requests_)
      std::ranges::stable_sort(request.values, {}, &Value::key);
    return std::move(requests_);
  }

 private:
  RequestValues& request_of(const Json& record) {
    const auto found = places_.find(record.at("request"));
    if (found == places_.end()) throw Error("no line before it has its request");
    return requests_[found->second];
  }

  void add_request(const Json& record) {
    const Json& label = record.at("request_id");
    places_[record.at("request")] = requests_.size();
    requests_.push_back({record.at("request"),
                         label.is_null() ? std::nullopt : std::optional(label.get<std::string>()),
                         record.at("choice"), record.at("prompt")});
  }

  void add_step(const Json& record) {
    ordinals_.clear();
    for (const Json& member : record.at("requests")) {
      Value value{.position = member.at("position").get<int>() + member.at("rows").get<int>() -
                              member.at("draws").get<int>(),
                  .layer = kHeadLayer,
                  .role = texts_.number_of("token"),
                  .kind = Value::kToken,
                  .op = texts_.number_of("sample"),
                  .tensor = texts_.number_of("token"),
                  .index = INT32_MAX,
                  .rank = record.at("rank"),
                  .step = record.at("step")};
      for (const Json& token : member.value("drawn", Json::array())) {
        value.digest.hash = token.get<int32_t>();
        request_of(member).values.push_back(value);
        ++value.position;
      }
    }
  }

  void add_op(const Json& record) {
    const std::string op = record.at("op");
    const std::string tensor = record.at("tensor");
    const bool common =
        tensor == kResidual || tensor == kExperts || tensor == kEntries || tensor == kBlocks;
    if (whole_ && !common && op != "logits") return;
    // When a back end stores the state of generated rows is its own affair.
    if (tensor == kState && record.at("phase") != "prefill") return;
    const int rank = record.at("rank");
    const int parts = std::max(1, reader_.header().at("layout").at("tensor").get<int>());
    const Json& dtype = record.at("dtype");
    Value value{.position = record.at("position"),
                .layer = layer_of(record),
                .role = texts_.number_of(whole_ && common ? tensor : op + ' ' + tensor),
                .part = whole_ ? 0 : rank % parts,
                .kind = dtype == "I32"  ? Value::kChoice
                        : dtype == "U8" ? Value::kCodes
                                        : Value::kReal,
                .op = texts_.number_of(op),
                .tensor = texts_.number_of(tensor),
                .index = record.at("index"),
                .width = record.at("width"),
                .rank = rank,
                .step = record.at("step")};
    const bool laid_out = tensor == kState || tensor == kPages;  // As each back end likes.
    RequestValues& request = request_of(record);
    const auto rows = static_cast<size_t>(reader_.rows_that_count(record));
    for (size_t row = 0; row < rows; ++row, ++value.position) {
      value.ordinal = ordinals_[{request.id, rank, value.layer, value.role, value.position}]++;
      value.digest = {parse_hex(record["hash"].at(row).get<std::string>()),
                      record.at("min").at(row),
                      record.at("max").at(row),
                      record.at("norm").at(row),
                      laid_out ? 0 : record.at("sketch").at(row).get<float>(),
                      record.at("non_finite").at(row)};
      request.values.push_back(value);
    }
  }

  TraceReader& reader_;
  Texts& texts_;
  bool whole_;
  std::vector<RequestValues> requests_;
  std::map<uint64_t, size_t> places_;
  std::map<std::tuple<uint64_t, int, int, int, int>, int> ordinals_;  // In the present step.
};

}  // namespace

int Texts::number_of(const std::string& text) {
  const auto [found, added] = numbers_.try_emplace(text, texts_.size());
  if (added) texts_.push_back(text);
  return found->second;
}

std::vector<RequestValues> read_values(TraceReader& reader, Texts& texts, bool whole) {
  return Collector(reader, texts, whole).collect();
}

}  // namespace plait::trace
