#include "trace/reading/reader.h"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstring>

#include "base/error.h"
#include "base/log.h"
#include "trace/values/options.h"

namespace plait::trace {

TraceReader::TraceReader(std::filesystem::path path) : path_(std::move(path)), file_(path_) {
  if (!file_) throw ConfigError(str("Cannot read {}: {}.", name(), std::strerror(errno)));
  const auto refuse = [&] {
    throw ConfigError(
        str("{} does not begin with a trace's header. Make one with --trace FILE.", name()));
  };
  try {
    if (!next(header_)) refuse();
  } catch (const Error&) {
    refuse();
  }
  if (!header_.is_object() || header_["format"] != kFormat) refuse();
  if (header_["version"] != kFormatVersion) {
    throw ConfigError(
        str("{} is a trace of version {}, and this Plait reads version {}. Read it "
            "with the Plait that wrote it.",
            name(), header_["version"].dump(), kFormatVersion));
  }
  for (const char* key : {"architecture", "shape", "device", "layout", "arguments", "limits",
                          "all_steps", "all_ops"}) {
    if (!header_.contains(key))
      throw ConfigError(
          str("The header of {} is damaged: it has no `{}`. Trace again.", name(), key));
  }
}

bool TraceReader::next(Json& record) {
  for (std::string text; std::getline(file_, text);) {
    ++line_;
    if (text.find_first_not_of(" \t\r") == std::string::npos) continue;
    try {
      record = parse_json(text);
      return true;
    } catch (const Error&) {
      if (!file_.eof() || line_ == 1) throw;
      log_warning("The last line of {} is cut short, and is left out.", name());
    }
  }
  return false;
}

void TraceReader::read(const std::function<void(const std::string&, const Json&)>& visit) {
  const auto refuse = [&](const std::exception& error) {
    throw ConfigError(str("Line {} of {} is damaged: {}. Cut the file before it, or trace again.",
                          line_, name(), error.what()));
  };
  try {
    for (Json record; next(record);) {
      const std::string type = record.at("type");
      if (type == "step") note_step(record);
      if (type == "end") log_warning("{} ends early, at its size limit.", name());
      visit(type, record);
    }
  } catch (const Error& error) {
    refuse(error);
  } catch (const Json::exception& error) {
    refuse(error);
  }
}

void TraceReader::note_step(const Json& record) {
  for (const Json& member : record.at("requests")) {
    const int64_t rows = member.contains("accepted") ? 1 + member["accepted"].get<int64_t>()
                                                     : member.at("rows").get<int>();
    ends_[member.at("request")] = static_cast<int>(member.at("position").get<int>() + rows);
  }
}

int TraceReader::rows_that_count(const Json& record) const {
  const auto end = ends_.find(record.at("request"));
  if (end == ends_.end()) throw Error("its request is in no step");
  if (record.at("phase") == "draft") return 0;
  return std::clamp<int64_t>(int64_t{end->second} - record.at("position").get<int>(), 0,
                             std::ssize(record.at("hash")));
}

int layer_of(const Json& op_record) {
  const Json& layer = op_record.at("layer");
  for (const int end : {kEmbeddingLayer, kHeadLayer}) {
    if (layer.is_string() && layer == layer_name(end)) return end;
  }
  return layer;
}

uint64_t parse_hex(std::string_view digits) {
  uint64_t value = 0;
  const char* begin = digits.data();
  const char* end = begin + digits.size();
  const auto [stop, error] = std::from_chars(begin, end, value, 16);
  if (error != std::errc() || stop != end) throw Error("a number is not hexadecimal");
  return value;
}

}  // namespace plait::trace
