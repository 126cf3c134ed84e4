#include "hub/listing.h"

#include "base/format.h"
#include "base/json.h"
#include "base/log.h"
#include "base/path.h"
#include "hub/http.h"

namespace plait::hub {
namespace {

constexpr size_t kMaxPageBytes = size_t{64} << 20;
constexpr int kMaxPages = 1000;

struct Page {
  std::string body;
  std::string next_url;
};

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

Page get_page(const std::string& url, const HubSettings& settings, int tries) {
  for (int failures = 1;; ++failures) {
    Page page;
    const auto collect = [&](uint64_t /*offset*/, std::string_view bytes) {
      if (page.body.append(bytes).size() > kMaxPageBytes)
        throw Error("the hub's answer has no end");
    };
    try {
      page.next_url =
          get({.url = url, .timeout_s = settings.metadata_timeout_s, .on_body = collect}, settings);
      return page;
    } catch (const TransientError& error) {
      if (failures == tries || !back_off(error, failures, settings)) throw;
    }
  }
}

// Calls `read` with the page's JSON. A captive portal or a wrong endpoint sends something else.
void read_page(const Page& page, const HubSettings& settings,
               const std::function<void(const Json&)>& read) {
  try {
    read(parse_json(page.body));
  } catch (const std::exception&) {
    throw Error(
        str("{} does not answer as a Hugging Face hub does; check HF_ENDPOINT", settings.endpoint));
  }
}

RemoteFile read_file_entry(const Json& entry) {
  const bool large = entry.contains("lfs") && !entry.at("lfs").is_null();
  const auto digest = (large ? entry.at("lfs") : entry).at("oid").get<std::string>();
  return {.path = entry.at("path").get<std::string>(),
          .bytes = entry.at("size").get<uint64_t>(),
          .digest = is_hex(digest, large ? 64 : 40) ? digest : ""};
}

// Everything is asked for by commit, so a push meanwhile cannot mix two versions.
Listing list_commit(const std::string& model, const std::string& commit,
                    const HubSettings& settings, int tries) {
  Listing listing{.commit = commit};
  Page page{.next_url =
                str("{}/api/models/{}/tree/{}?recursive=true", settings.endpoint, model, commit)};
  for (int count = 0; !page.next_url.empty(); ++count) {
    if (count == kMaxPages) throw Error("the hub's list of files has no end");
    page = get_page(page.next_url, settings, tries);
    read_page(page, settings, [&](const Json& entries) {
      for (const Json& entry : entries) {
        if (entry.at("type") == "file") listing.files.push_back(read_file_entry(entry));
      }
    });
  }
  for (const RemoteFile& file : listing.files) {
    if (!stays_inside(file.path)) {
      throw Error(str("the hub lists {}, which is outside the model's folder; check HF_ENDPOINT",
                      Json(file.path).dump()));
    }
  }
  return listing;
}

// The commit from which the revision's config.json is served, or nothing. Mirrors may say that
// only to a HEAD, which is how Hugging Face's client asks.
std::string served_commit(const std::string& model, const std::string& revision,
                          const HubSettings& settings) {
  std::string commit;
  get({.url = str("{}/{}/resolve/{}/config.json", settings.endpoint, model, url_encode(revision)),
       .timeout_s = settings.metadata_timeout_s,
       .on_headers =
           [&](const Headers& headers) {
             if (is_commit(headers["x-repo-commit"])) commit = headers["x-repo-commit"];
           }},
      settings);
  return commit;
}

}  // namespace

Listing list_files(const std::string& model, const std::string& revision,
                   const HubSettings& settings, int tries) {
  const std::string url =
      str("{}/api/models/{}/revision/{}", settings.endpoint, model, url_encode(revision));
  std::string named;
  read_page(get_page(url, settings, tries), settings, [&](const Json& info) {
    named = info.at("sha").get<std::string>();
    if (!is_commit(named)) throw Error("not a commit");
  });
  try {
    return list_commit(model, named, settings, tries);
  } catch (const StatusError& error) {
    if (error.status() != 404) throw;
  }
  // A mirror's description of a branch may be of another age than its files.
  const std::string served = served_commit(model, revision, settings);
  if (served.empty() || served == named) {
    throw Error(
        str("{} names commit {} for {}, and cannot list it; try again later, or give --revision "
            "another commit",
            settings.endpoint, named, revision));
  }
  log_warning(
      "{} names commit {} for {}, and cannot list it. Using {}, from which it serves the files",
      settings.endpoint, named, revision, served);
  return list_commit(model, served, settings, tries);
}

bool is_commit(std::string_view revision) { return is_hex(revision, 40); }

}  // namespace plait::hub
