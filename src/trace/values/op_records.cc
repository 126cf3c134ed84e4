#include "trace/values/op_records.h"

#include <array>
#include <charconv>
#include <set>
#include <unordered_map>

#include "trace/values/dump.h"
#include "trace/values/op_outputs.h"

namespace plait::trace {
namespace {

// Items of one probe, of one sequence and at consecutive positions.
struct Run {
  int member = 0;
  int position = 0;
  int first = 0;
  int count = 0;
  int first_draft = 0;  // Which of the sequence's drafts its first item is. 0 or less is none.
};

template <typename Number>
void append_number(std::string& text, Number number) {
  std::array<char, 32> digits;
  text.append(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
}

template <typename Item, typename Append>
void append_list(std::string& text, std::span<const Item> items, const Append& append) {
  for (const Item& item : items) {
    text += &item == items.data() ? '[' : ',';
    append(item);
  }
  text += ']';
}

class OpReporter {
 public:
  OpReporter(const WatchedStep& step, const TraceOptions& options, int rank, StepReport& report)
      : plan_(*step.plan),
        options_(options),
        step_(step.number),
        rank_(rank),
        report_(report),
        dump_name_(str("step-{}.rank-{}.safetensors", step.number, rank)) {
    for (const StepEntry& entry : plan_.descriptor.entries())
      members_.emplace(entry.slot, members_.size());
  }

  void take(const ProbePage& page, const Probe& probe) {
    if (probe.kind == Probe::kValues) return write(page.data_of<std::byte>(probe), probe.shape);
    write();
    if (probe.kind == Probe::kRows)
      rows_ = {page.data_of<RowInfo>(probe), size_t{1} * probe.shape.rows};
    if (probe.kind == Probe::kSeqs) seqs_ = page.data_of<SeqInfo>(probe);
    if (probe.kind == Probe::kSampleRows) sample_rows_ = page.data_of<int32_t>(probe);
    if (probe.kind != Probe::kDigests) return;
    probe_ = &probe;
    digests_ = page.data_of<Digest>(probe);
    find_runs();
    if (plan_.watch.checked) find_faults();
  }

  void finish() {
    write();
    if (!dump_.empty()) report_.dumped_bytes += dump_.save(options_.dump_folder() / dump_name_);
  }

 private:
  void find_runs() {
    runs_.clear();
    const Probe& probe = *probe_;
    for (int item = 0; item < probe.shape.rows; ++item) {
      const int row = probe.items == DigestArgs::kUnits ? seqs_[item].first_row
                      : probe.sampled                   ? sample_rows_[item]
                                                        : probe.first_row + item;
      PLAIT_CHECK(row < std::ssize(rows_));
      const RowInfo& info = rows_[row];
      const int position =
          probe.items == DigestArgs::kRows ? info.position : digests_[item].position;
      if (info.slot == kPaddingSlot || position == kNoPosition) continue;
      const SeqInfo& seq = seqs_[info.seq];
      if (seq.since > 0 && position < seq.since + probe.inexact_rows) continue;
      const int member = members_.at(info.slot);
      if (Run* last = runs_.empty() ? nullptr : &runs_.back();
          last != nullptr && last->member == member && last->first + last->count == item &&
          last->position + last->count == position) {
        ++last->count;
      } else {
        runs_.push_back(
            {member, position, item, 1, position + 1 - (seq.start + seq.rows - seq.drafts)});
      }
    }
  }

  void find_faults() {
    const Probe& probe = *probe_;
    if (probe.masked || probe.place.part == StepPart::kDrafter) return;
    for (const Run& run : runs_) {
      for (int i = 0; i < run.count; ++i) {
        const int draft = std::max(0, run.first_draft + i);
        if (digests_[run.first + i].non_finite == 0 || !faulty_.emplace(run.member, draft).second)
          continue;
        report_.faults.push_back({plan_.members[run.member].id, draft, probe.place.layer,
                                  probe.place.index, run.position + i, rank_, probe.op,
                                  probe.tensor});
      }
    }
  }

  // The last probe of digests, if that is still to be done.
  void write(const std::byte* values = nullptr, Tensor whole = {}) {
    const Probe* probe = std::exchange(probe_, nullptr);
    const TraceFilter& filter = options_.filter;
    if (probe == nullptr || !plan_.watch.traces() || !filter.ranks.has(rank_) ||
        !filter.layers.has(probe->place.layer) || !filter.ops.has(probe->op)) {
      return;
    }
    whole.data = const_cast<std::byte*>(values);
    for (const Run& run : runs_) {
      const char* phase = probe->place.part == StepPart::kDrafter                 ? "draft"
                          : run.member < plan_.descriptor.shape().generating_seqs ? "decode"
                                                                                  : "prefill";
      if (plan_.watch.traced[run.member] == 0 || !filter.phases.has(phase)) continue;
      write_digests(*probe, phase, run);
      if (values != nullptr) write_values(*probe, run, whole.row_range(run.first, run.count));
      report_.records += "}\n";
    }
  }

  void write_digests(const Probe& probe, const char* phase, const Run& run) {
    std::string& text = report_.records;
    const int layer = probe.place.layer;
    const char* quote = layer == kEmbeddingLayer || layer == kHeadLayer ? "\"" : "";
    text +=
        str(R"({{"type":"op","step":{},"rank":{},"request":{},"phase":"{}","layer":{}{}{},)"
            R"("index":{},"op":"{}","tensor":"{}","dtype":"{}","width":{},"position":{},"hash":)",
            step_, rank_, plan_.members[run.member].id, phase, quote, layer_name(layer), quote,
            probe.place.index, probe.op, probe.tensor, name_of(probe.shape.dtype), probe.shape.cols,
            run.position);
    const std::span digests(digests_ + run.first, run.count);
    append_list(text, digests,
                [&](const Digest& digest) { text += str(R"("{:016x}")", digest.hash); });
    const auto column = [&](const char* key, auto figure) {
      text += key;
      append_list(text, digests,
                  [&](const Digest& digest) { append_number(text, digest.*figure); });
    };
    column(R"(,"min":)", &Digest::least);
    column(R"(,"max":)", &Digest::greatest);
    column(R"(,"norm":)", &Digest::norm);
    column(R"(,"sketch":)", &Digest::sketch);
    column(R"(,"non_finite":)", &Digest::non_finite);
  }

  void write_values(const Probe& probe, const Run& run, const Tensor& rows) {
    std::string& text = report_.records;
    if (std::string_view(probe.tensor) == kExperts) {
      for (int row = 0; row < rows.rows; ++row) {
        text += row == 0 ? R"(,"experts":[)" : ",";
        append_list(text, std::span<const int32_t>(rows.row<int32_t>(row), rows.cols),
                    [&](int32_t id) { append_number(text, id); });
      }
      text += ']';
    }
    if (!options_.filter.dumps.lists(probe.op)) return;
    const std::string name =
        dump_.add(str("request-{}.layer-{}.{}.{}", plan_.members[run.member].id,
                      layer_name(probe.place.layer), probe.op, probe.tensor),
                  rows);
    text += str(R"(,"dump":["{}","{}"])", dump_name_, name);
  }

  const StepPlan& plan_;
  const TraceOptions& options_;
  uint64_t step_;
  int rank_;
  StepReport& report_;
  std::string dump_name_;
  Dump dump_;
  std::unordered_map<int32_t, int> members_;  // By slot.
  std::set<std::pair<int, int>> faulty_;      // Members, and their drafts.

  std::span<const RowInfo> rows_;
  const SeqInfo* seqs_ = nullptr;
  const int32_t* sample_rows_ = nullptr;
  const Probe* probe_ = nullptr;
  const Digest* digests_ = nullptr;
  std::vector<Run> runs_;
};

}  // namespace

void report_ops(const WatchedStep& step, std::span<const ProbePage> pages,
                const TraceOptions& options, int rank, StepReport& report) {
  OpReporter reporter(step, options, rank, report);
  for (const ProbePage& page : pages) {
    for (const Probe& probe : page.probes) reporter.take(page, probe);
  }
  reporter.finish();
}

}  // namespace plait::trace
