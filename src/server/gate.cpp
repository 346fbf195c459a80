#include "server/gate.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <algorithm>
#include <cctype>
#include <iterator>
#include <random>

#include "base/log.h"
#include "server/json_text.h"

namespace quire {
namespace {

// For probes and scrapers, which have no key. All else needs it, so a new route cannot be left open by oversight.
constexpr std::array<std::string_view, 5> kOpenPaths{"/health", "/ping", "/metrics", "/version", "/load"};

// Headers that a page may always send.
constexpr std::array kSafeHeaders{"accept", "accept-language", "content-language", "content-type"};

bool same_word(std::string_view a, std::string_view b) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  return std::ranges::equal(a, b, {}, lower, lower);
}

template <class List>
bool lists(const List& list, std::string_view word) {
  return std::ranges::any_of(list, [&](std::string_view each) { return each == "*" || same_word(each, word); });
}

std::string_view trim(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t") + 1);
}

// Some values are the client's own, so nothing but visible ASCII goes out.
void add_header(Screening& screening, std::string_view name, std::string_view value) {
  std::string& out = screening.headers;
  (out += name) += ": ";
  std::ranges::replace_copy_if(value, std::back_inserter(out), [](char byte) { return byte < ' ' || byte > '~'; }, '?');
  out += "\r\n";
}

bool allows_headers(const CorsConfig& cors, std::string_view names) {
  while (!names.empty()) {
    const size_t end = std::min(names.find(','), names.size());
    const std::string_view name = trim(names.substr(0, end));
    if (!lists(cors.headers, name) && !lists(kSafeHeaders, name)) return false;
    names.remove_prefix(std::min(end + 1, names.size()));
  }
  return true;
}

}  // namespace

std::string random_id() {
  thread_local std::mt19937_64 random = [] {
    std::random_device device;
    std::seed_seq seed{device(), device(), device(), device()};
    return std::mt19937_64(seed);
  }();
  return fmt::format("{:016x}", random());
}

Gate::Gate(const ServerConfig& config) : config_(config), root_(config.root_path) {
  while (root_.ends_with('/')) root_.pop_back();
  if (!root_.empty() && !root_.starts_with('/')) root_.insert(root_.begin(), '/');
  for (const std::string& key : config.api_keys) {
    if (!key.empty()) keys_.push_back(digest(key));
  }
  if (keys_.empty() && !config.api_keys.empty()) log::warning("The API key is empty, so no request needs one");
}

Screening Gate::screen(HttpRequest& request) const {
  if (request.path.starts_with(root_) && request.path[root_.size()] == '/') request.path.erase(0, root_.size());
  Screening screening;
  if (config_.request_id_headers) {
    add_header(screening, "x-request-id", request.request_id.empty() ? random_id() + random_id() : request.request_id);
  }
  apply_cors(request, screening);
  if (screening.status == 0 && !may_pass(request)) {
    add_header(screening, "www-authenticate", "Bearer");
    screening.status = 401;
    screening.body = R"({"error":"Unauthorized"})";
  }
  return screening;
}

Gate::Digest Gate::digest(std::string_view key) {
  Digest digest{};
  SHA256(reinterpret_cast<const unsigned char*>(key.data()), key.size(), digest.data());
  return digest;
}

// Digests of one length are compared, all of them and whole, so the time says nothing of any key.
bool Gate::is_key(std::string_view key) const {
  if (key.empty()) return false;
  const Digest given = digest(key);
  bool found = false;
  for (const Digest& each : keys_) found |= CRYPTO_memcmp(each.data(), given.data(), given.size()) == 0;
  return found;
}

bool Gate::may_pass(const HttpRequest& request) const {
  if (keys_.empty() || std::ranges::count(kOpenPaths, request.path) > 0) return true;
  constexpr std::string_view kScheme = "Bearer ";
  const std::string_view authorization = request.header("authorization");
  if (same_word(authorization.substr(0, kScheme.size()), kScheme) && is_key(authorization.substr(kScheme.size()))) {
    return true;
  }
  return is_key(request.header("x-api-key"));
}

void Gate::apply_cors(const HttpRequest& request, Screening& screening) const {
  const CorsConfig& cors = config_.cors;
  // A browser takes no "*" with credentials.
  const bool wildcard = !cors.credentials && std::ranges::count(cors.origins, "*") > 0;
  if (!wildcard && !cors.origins.empty()) add_header(screening, "vary", "Origin");
  const std::string_view origin = request.header("origin");
  if (origin.empty()) return;
  const bool allowed = lists(cors.origins, origin);
  if (allowed) {
    add_header(screening, "access-control-allow-origin", wildcard ? "*" : origin);
    if (cors.credentials) add_header(screening, "access-control-allow-credentials", "true");
    if (config_.request_id_headers) add_header(screening, "access-control-expose-headers", "x-request-id");
  }

  const std::string_view method = request.header("access-control-request-method");
  if (request.method != "OPTIONS" || method.empty()) return;
  const std::string_view headers = request.header("access-control-request-headers");
  const auto refuse = [&](std::string_view what) {
    screening.status = 400;
    screening.body = error_json(400, "Bad Request", fmt::format("Disallowed CORS {0}: see --allowed-{0}s.", what));
  };
  if (!allowed) return refuse("origin");
  if (!lists(cors.methods, method)) return refuse("method");
  if (!allows_headers(cors, headers)) return refuse("header");
  screening.status = 200;
  add_header(screening, "access-control-allow-methods", method);
  if (!headers.empty()) add_header(screening, "access-control-allow-headers", headers);
  add_header(screening, "access-control-max-age", "600");
}

}  // namespace quire
