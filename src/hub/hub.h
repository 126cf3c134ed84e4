// A model's name to a local folder, through the Hugging Face cache that other programs share.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace plait {

struct HubSettings {
  std::filesystem::path cache_dir;  // Holds the models--owner--name folders.
  std::string endpoint = "https://huggingface.co";
  std::string token;
  bool offline = false;

  // Empty means a direct connection, and the system's certificates.
  std::string http_proxy;
  std::string https_proxy;
  std::string no_proxy;
  std::filesystem::path ca_file;
  std::filesystem::path ca_dir;

  int metadata_timeout_s = 10;
  int stall_timeout_s = 30;  // A transfer that is silent for this long is resumed.
  int retry_delay_ms = 500;  // Doubles with each failure in a row.
};

struct DownloadProgress {
  std::string_view file;     // The one being fetched.
  uint64_t done_bytes = 0;   // Over all the files that the cache lacked.
  uint64_t total_bytes = 0;  // The last report has done_bytes equal to this.
};

// Called often, on the caller's thread, and never when everything is cached. An exception that it
// throws stops the download, which resumes next time.
using ProgressCallback = std::function<void(const DownloadProgress&)>;

struct ModelRequest {
  std::string model;     // A folder, or a hub name such as "Qwen/Qwen3.5-0.8B".
  std::string revision;  // A branch, tag or commit. Empty means "main".
  bool weights = true;   // False leaves out the safetensors files, for random weights.
};

// The folder with the model's files, after downloading those that serving needs. A folder that
// exists is returned as it is. Throws ConfigError.
std::filesystem::path resolve_model(const ModelRequest& request, const HubSettings& settings,
                                    const ProgressCallback& on_progress = {});

}  // namespace plait
