#include "checkpoint/hub/client.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <thread>

#include "base/log.h"
#include "checkpoint/files.h"
#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/environment.h"
#include "checkpoint/json.h"

namespace quire::checkpoint {
namespace {

using namespace std::chrono_literals;

constexpr int kAttempts = 5;
constexpr auto kFirstPause = 250ms;
constexpr int64_t kLongestPauseSeconds = 300;  // the Hub's rate limits have windows of this length
constexpr int kMaxRedirects = 10;
constexpr size_t kMaxListingBytes = 1 << 26;

std::optional<int64_t> parse_count(std::string_view text) {
  int64_t count = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), count);
  if (error != std::errc() || end != text.end() || count < 0) return {};
  return count;
}

std::chrono::milliseconds read_timeout(const char* name) {
  const std::string text = variable({name});
  if (text.empty()) return 10s;
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (*end != 0 || !(seconds > 0)) fail("{} must be a number of seconds above 0, but is {}", name, text);
  // A day is as good as for ever, and overflows no clock.
  return std::chrono::milliseconds(static_cast<int64_t>(std::min(seconds, 86400.0) * 1000));
}

Url read_endpoint() {
  const std::string text = variable({"HF_ENDPOINT"});
  std::optional<Url> url = Url::parse(text.empty() ? "https://huggingface.co" : text);
  if (!url) fail("HF_ENDPOINT must be an http:// or https:// URL");
  url->target.erase(url->target.find_last_not_of('/') + 1);
  return *url;
}

std::string find_token() {
  if (variable_is_true({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return {};
  if (std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}); !token.empty()) return token;
  const std::string named = variable({"HF_TOKEN_PATH"});
  const std::filesystem::path path = named.empty() ? hf_home() / "token" : expand_home(named);
  return is_file(path) ? read_file(path) : "";
}

// The Hub describes a large file on the redirect to its storage, whose own ETag is something else.
bool describes_target(const HttpResponse& response) {
  return !response.header("X-Linked-Etag").empty() && !response.header("X-Linked-Size").empty();
}

}  // namespace

HubClient::HubClient(std::string repo, const std::string& token)
    : repo_(std::move(repo)),
      endpoint_(read_endpoint()),
      metadata_timeout_(read_timeout("HF_HUB_ETAG_TIMEOUT")),
      download_timeout_(read_timeout("HF_HUB_DOWNLOAD_TIMEOUT")) {
  const std::string bearer = trimmed(token.empty() ? find_token() : token);
  if (std::ranges::any_of(bearer, [](uint8_t c) { return c <= ' ' || c > '~'; })) {
    fail("the Hugging Face token has a character that no token has");
  }
  if (!bearer.empty()) authorization_ = "Bearer " + bearer;
  if (!endpoint_.credentials.empty()) authorization_ = basic_authorization(endpoint_.credentials);
}

Url HubClient::url(const std::string& path) const {
  Url url = endpoint_;
  url.target += path;
  return url;
}

Url HubClient::file_url(const std::string& commit, const std::string& name) const {
  return url(fmt::format("/{}/resolve/{}/{}", repo_, commit, percent_encode(name, "/")));
}

HttpResponse HubClient::send(HttpRequest request, const std::string& subject) const {
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    HttpRequest hop = request;
    if (!authorization_.empty() && hop.url.origin() == endpoint_.origin()) {
      hop.headers.emplace_back("Authorization", authorization_);
    }
    HttpResponse response(hop);
    if (response.status() == 200 || response.status() == 206) return response;
    if (response.status() / 100 != 3) explain(response, hop.url, subject);
    if (request.head && describes_target(response)) return response;
    const std::optional<Url> next = hop.url.follow(response.header("Location"));
    if (!next || (hop.url.tls && !next->tls)) {
      throw Unavailable(fmt::format("{} redirects {} to an invalid or insecure URL", hop.url.authority(), subject));
    }
    request.url = *next;
  }
  throw Unavailable(fmt::format("{} redirects {} too many times", endpoint_.authority(), subject));
}

void HubClient::explain(const HttpResponse& response, const Url& url, const std::string& subject) const {
  const int status = response.status();
  const std::string code = response.header("X-Error-Code");
  if (code == "RevisionNotFound" || code == "EntryNotFound") fail("{} has no {}", repo_, subject);

  std::string message = fmt::format("{} answered HTTP {} for {}", url.authority(), status, subject);
  if (status == 408 || status == 429 || status == 500 || (status >= 502 && status <= 504)) {
    const int64_t pause = parse_count(response.header("Retry-After")).value_or(0);
    throw Interrupted(message, std::chrono::seconds(std::min(pause, kLongestPauseSeconds)));
  }
  const std::string_view remedy = authorization_.empty() ? "set HF_TOKEN" : "use a token that may read it";
  if (code == "GatedRepo") {
    message +=
        fmt::format(": the model is gated, so ask for access at {}/{} and {}", endpoint_.origin(), repo_, remedy);
  } else if (url.origin() == endpoint_.origin() && (status == 401 || status == 403 || status == 404)) {
    message += fmt::format(": there is no such folder or public model; if it is private, {}", remedy);
  }
  throw Unavailable(message);
}

Listing HubClient::list(const std::string& revision) const {
  const Url address = url(fmt::format("/api/models/{}/revision/{}", repo_, percent_encode(revision)));
  HttpResponse response = send({.url = address, .timeout = metadata_timeout_}, "revision " + revision);
  std::string text;
  std::array<char, 16384> buffer;
  while (const size_t count = response.read(buffer)) {
    text.append(buffer.data(), count);
    if (text.size() > kMaxListingBytes) throw Unavailable("the list of its files is too long");
  }
  try {
    const Json json = Json::parse(text, "the answer of " + endpoint_.authority());
    Listing listing{.commit = json["sha"].string()};
    if (!is_commit(listing.commit)) json["sha"].reject("a commit");
    for (const Json& file : json["siblings"].items()) listing.files.push_back(file["rfilename"].string());
    return listing;
  } catch (const Error& error) {
    throw Unavailable(error.what());  // such as the page of a captive portal
  }
}

RemoteFile HubClient::describe(const std::string& commit, const std::string& name) const {
  const HttpResponse response = send({.url = file_url(commit, name), .head = true, .timeout = metadata_timeout_}, name);
  const auto header = [&](std::string_view preferred, std::string_view other) {
    return response.header(response.header(preferred).empty() ? other : preferred);
  };
  std::string etag = header("X-Linked-Etag", "ETag");
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  const std::optional<int64_t> size = parse_count(header("X-Linked-Size", "Content-Length"));
  if (!size || !is_inner_path(etag) || percent_encode(etag) != etag) {
    throw Unavailable(fmt::format("{} gave no valid ETag and size for {}", endpoint_.authority(), name));
  }
  return {commit, name, etag, *size};
}

HttpResponse HubClient::open(const RemoteFile& file, int64_t offset) const {
  // Always from the Hub's own URL: the signed one that it redirects to expires.
  HttpRequest request{.url = file_url(file.commit, file.name), .timeout = download_timeout_};
  if (offset > 0) request.headers.emplace_back("Range", fmt::format("bytes={}-", offset));
  HttpResponse response = send(request, file.name);
  if (response.status() == 206 && !response.header("Content-Range").starts_with(fmt::format("bytes {}-", offset))) {
    throw Unavailable(fmt::format("{} sent the wrong part of {}", endpoint_.authority(), file.name));
  }
  return response;
}

void with_retries(FunctionRef<void()> attempt, const int64_t* reached) {
  int64_t furthest = reached != nullptr ? *reached : 0;
  for (int failures = 1;; ++failures) {
    try {
      return attempt();
    } catch (const Interrupted& error) {
      if (reached != nullptr && *reached > furthest) {
        furthest = *reached;
        failures = 1;
      }
      if (failures == kAttempts) throw;
      const auto pause = std::max<std::chrono::milliseconds>(kFirstPause * (1 << (failures - 1)), error.retry_after());
      log::warning("Trying again in {} s: {}", std::chrono::duration<double>(pause).count(), error.what());
      std::this_thread::sleep_for(pause);
    }
  }
}

}  // namespace quire::checkpoint
