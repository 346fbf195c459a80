#include "app/api_client.h"

#include <algorithm>
#include <array>
#include <chrono>

#include "app/flag_values.h"

namespace quire {
namespace {

using checkpoint::HttpResponse;
using checkpoint::Json;

constexpr size_t kMaxLineBytes = size_t{64} << 20;
constexpr size_t kMaxQuotedBytes = 500;
constexpr auto kTimeout = std::chrono::minutes(10);  // a request may wait in a long queue

void read_lines(HttpResponse& response, FunctionRef<void(std::string_view)> take) {
  std::array<char, 1 << 14> buffer{};
  std::string line;
  while (const size_t count = response.read(buffer)) {
    for (const char c : std::span(buffer).first(count)) {
      if (c == '\n') take(std::exchange(line, {}));
      if (c != '\n' && c != '\r') line += c;
    }
    if (line.size() > kMaxLineBytes) fail("a line of the server's reply is longer than {} bytes", kMaxLineBytes);
  }
  take(line);
}

std::string read_body(HttpResponse& response) {
  std::string body;
  read_lines(response, [&](std::string_view line) {
    body += line;
    if (body.size() > kMaxLineBytes) fail("the server's reply is longer than {} bytes", kMaxLineBytes);
  });
  return body;
}

// A proxy, or another kind of server, may send anything.
std::string error_message(const std::string& body) {
  try {
    return Json::parse(body, "the reply")["error"]["message"].string();
  } catch (const Error&) {
    return body.substr(0, kMaxQuotedBytes);
  }
}

}  // namespace

ApiClient::ApiClient(checkpoint::Url base, const std::string& api_key, Headers headers)
    : base_(std::move(base)), headers_(std::move(headers)) {
  if (std::ranges::any_of(api_key, [](unsigned char c) { return c < ' '; })) {
    fail("the API key holds a control character, such as a line's end");
  }
  if (std::ranges::any_of(headers_, [](const auto& header) { return lower_case(header.first) == "authorization"; }))
    return;
  if (!base_.credentials.empty()) {
    headers_.emplace_back("Authorization", checkpoint::basic_authorization(base_.credentials));
  } else if (!api_key.empty()) {
    headers_.emplace_back("Authorization", "Bearer " + api_key);
  }
}

HttpResponse ApiClient::send(std::string_view route, std::string body) const {
  checkpoint::HttpRequest request{.url = base_, .headers = headers_, .timeout = kTimeout, .body = std::move(body)};
  std::string& target = request.url.target;
  const size_t path_end = std::min(target.find('?'), target.size());
  target.insert(path_end, fmt::format("{}{}", target.substr(0, path_end).ends_with('/') ? "" : "/", route));
  if (!request.body.empty()) request.headers.emplace_back("Content-Type", "application/json");
  HttpResponse response(request);
  if (const int status = response.status(); status != 200) {
    throw Refused(fmt::format("{}{} answered {}: {}", base_.origin(), target.substr(0, target.find('?')), status,
                              error_message(read_body(response))),
                  status);
  }
  return response;
}

Json ApiClient::call(std::string_view route, std::string body) const {
  HttpResponse response = send(route, std::move(body));
  return Json::parse(read_body(response), fmt::format("the server's reply to /{}", route));
}

void ApiClient::stream(std::string_view route, std::string body, FunctionRef<void(const Json&)> take) const {
  HttpResponse response = send(route, std::move(body));
  bool done = false;
  read_lines(response, [&](std::string_view line) {
    if (!line.starts_with("data:")) return;
    line.remove_prefix(line.starts_with("data: ") ? 6 : 5);
    done = line == "[DONE]";
    if (done) return;
    const Json chunk = Json::parse(line, "the server's stream");
    if (chunk["error"]) fail("the server gave up: {}", error_message(std::string(line)));
    take(chunk);
  });
  if (!done) fail("the server's stream ended before the reply did");
}

}  // namespace quire
