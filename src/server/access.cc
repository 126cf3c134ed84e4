#include "server/access.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/sha.h>
#include <strings.h>

#include <algorithm>
#include <array>

namespace plait {
namespace {

using Digest = std::array<unsigned char, SHA256_DIGEST_LENGTH>;

// Digests are compared, so that the time taken shows neither a key's bytes nor its length.
Digest digest_of(std::string_view text) {
  Digest digest{};
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return digest;
}

std::string_view credentials(const http::Request& request, const std::string& scheme) {
  const std::string header(request.header("authorization"));
  if (strncasecmp(header.c_str(), scheme.c_str(), scheme.size()) != 0) return {};
  return request.header("authorization").substr(scheme.size());
}

// A browser sends this by itself once it has it, so it counts only for the server's own page.
std::string basic_password(const http::Request& request) {
  const std::string_view site = request.header("sec-fetch-site");
  if (!site.empty() && site != "same-origin" && site != "none") return {};
  const std::string_view encoded = credentials(request, "Basic ");
  std::string text(encoded.size() + 1, '\0');
  if (EVP_DecodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                      reinterpret_cast<const unsigned char*>(encoded.data()),
                      static_cast<int>(encoded.size())) <= 0) {
    return {};
  }
  text.erase(text.find('\0'));
  return text.substr(text.find(':') + 1);
}

}  // namespace

bool Access::admits(const http::Request& request) const {
  if (api_keys.empty()) return true;
  int matches = 0;
  for (const Digest& offered :
       {digest_of(credentials(request, "Bearer ")), digest_of(request.header("x-api-key")),
        digest_of(basic_password(request))}) {
    for (const std::string& key : api_keys) {
      matches += CRYPTO_memcmp(offered.data(), digest_of(key).data(), offered.size()) == 0 ? 1 : 0;
    }
  }
  return matches > 0;
}

void Access::add_cors_headers(const http::Request& request, http::Response& response) const {
  const std::string_view origin = request.header("origin");
  const bool any = std::ranges::count(allowed_origins, "*") > 0;
  if (!any) response.headers.emplace_back("Vary", "Origin");
  if (origin.empty() || (!any && std::ranges::count(allowed_origins, origin) == 0)) return;
  response.headers.emplace_back("Access-Control-Allow-Origin", any ? "*" : origin);
  if (request.method != "OPTIONS") return;
  response.headers.emplace_back("Access-Control-Allow-Methods", "GET, POST");
  response.headers.emplace_back("Access-Control-Allow-Headers",
                                request.header("access-control-request-headers"));
  response.headers.emplace_back("Access-Control-Max-Age", "600");
}

}  // namespace plait
