#include "checkpoint/hub/url.h"

#include <charconv>
#include <cstdint>
#include <sstream>

#include "base/error.h"
#include "checkpoint/hub/environment.h"

namespace quire::checkpoint {
namespace {

constexpr size_t kNone = std::string_view::npos;
constexpr std::string_view kTargetPunctuation = "!$%&'()*+,/:;=?@[]";

std::string percent_decode(std::string_view text) {
  std::string result;
  for (size_t i = 0; i < text.size(); ++i) {
    uint8_t byte = 0;
    const char* digits = text.data() + i + 1;
    const bool escape =
        text[i] == '%' && i + 2 < text.size() && std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    result += escape ? static_cast<char>(byte) : text[i];
    if (escape) i += 2;
  }
  return result;
}

bool bypasses_proxy(const Url& url) {
  std::istringstream list(lower_case(variable({"no_proxy", "NO_PROXY"})));
  for (std::string entry; std::getline(list, entry, ',');) {
    entry = trimmed(entry);
    if (entry == "*") return true;
    entry.erase(0, entry.find_first_not_of("*."));
    for (const std::string& name : {url.host, url.authority(true)}) {
      if (!entry.empty() && (name == entry || name.ends_with("." + entry))) return true;
    }
  }
  return false;
}

}  // namespace

std::optional<Url> Url::parse(std::string_view text) {
  const size_t separator = text.find("://");
  const std::string scheme = lower_case(text.substr(0, separator));
  if (separator == kNone || (scheme != "http" && scheme != "https")) return {};
  text.remove_prefix(separator + 3);
  text = text.substr(0, text.find('#'));

  Url url{.tls = scheme == "https"};
  std::string_view host = text.substr(0, text.find_first_of("/?"));
  url.target = percent_encode(text.substr(host.size()), kTargetPunctuation);
  if (!url.target.starts_with('/')) url.target.insert(0, "/");
  if (const size_t at = host.rfind('@'); at != kNone) {
    url.credentials = percent_decode(host.substr(0, at));
    host.remove_prefix(at + 1);
  }
  url.port = url.tls ? "443" : "80";
  if (const size_t colon = host.rfind(':'); colon != kNone && !host.ends_with(']')) {
    uint16_t port = 0;
    const auto [end, error] = std::from_chars(host.begin() + colon + 1, host.end(), port);
    if (error != std::errc() || end != host.end()) return {};
    url.port = std::to_string(port);
    host = host.substr(0, colon);
  }
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  url.host = lower_case(host);
  if (host.empty() || percent_encode(host, ":") != host) return {};
  return url;
}

std::optional<Url> Url::follow(std::string_view location) const {
  if (location.empty()) return {};
  if (location.starts_with("//")) return parse(fmt::format("{}:{}", tls ? "https" : "http", location));
  if (location.find(':') < location.find_first_of("/?#")) return parse(location);
  const std::string path = target.substr(0, target.find('?'));
  const size_t kept = location.starts_with('/') ? 0 : location.starts_with('?') ? path.size() : path.rfind('/') + 1;
  return parse(fmt::format("{}{}{}", origin(), path.substr(0, kept), location));
}

std::string Url::authority(bool always_port) const {
  const std::string name = host.find(':') == kNone ? host : "[" + host + "]";
  return !always_port && port == (tls ? "443" : "80") ? name : name + ":" + port;
}

std::string Url::origin() const { return (tls ? "https://" : "http://") + authority(); }

std::optional<Url> Url::proxy() const {
  const std::string text = tls ? variable({"https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"})
                               : variable({"http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"});
  if (text.empty() || bypasses_proxy(*this)) return {};
  std::optional<Url> proxy = parse(text.find("://") == kNone ? "http://" + text : text);
  if (!proxy || proxy->tls) {
    fail("the proxy in {} or ALL_PROXY must be an http:// URL", tls ? "HTTPS_PROXY" : "HTTP_PROXY");
  }
  return proxy;
}

std::string percent_encode(std::string_view text, std::string_view keep) {
  std::string result;
  for (const char c : text) {
    const auto byte = static_cast<uint8_t>(c);
    const bool plain = (byte < 128 && std::isalnum(byte) != 0) || std::string_view("-._~").find(c) != kNone;
    result += plain || keep.find(c) != kNone ? std::string(1, c) : fmt::format("%{:02X}", byte);
  }
  return result;
}

}  // namespace quire::checkpoint
