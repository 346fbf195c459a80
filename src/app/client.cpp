#include "app/client.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <iostream>
#include <utility>

#include "base/error.h"
#include "base/function_ref.h"
#include "checkpoint/hub/http.h"
#include "checkpoint/json.h"
#include "server/json_text.h"

namespace quire {
namespace {

using checkpoint::HttpResponse;
using checkpoint::Json;
using Clock = std::chrono::steady_clock;

constexpr size_t kMaxLineBytes = size_t{64} << 20;
constexpr size_t kMaxQuotedBytes = 500;
constexpr auto kTimeout = std::chrono::minutes(10);  // a request may wait in a long queue

void show(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail("cannot write to standard output");
  }
}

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

// Prints a streamed reply as it comes, with its reasoning between marks.
class ReplyPrinter {
 public:
  void take(const Json& chunk) {
    if (const Json usage = chunk["usage"]) tokens_ = usage["completion_tokens"].integer(0, int64_t{1} << 40);
    for (const Json& choice : chunk["choices"].items()) {
      const Json delta = choice["delta"];
      print(delta["reasoning"].string(delta["reasoning_content"].string("")), /*reasoning=*/true);
      print(delta["content"].string(choice["text"].string("")), /*reasoning=*/false);
    }
  }

  // Returns the text without the reasoning.
  std::string finish(bool stats) {
    show(reasoning_ ? "\n</think>\n" : "\n");
    if (stats && first_) {
      const double seconds = std::chrono::duration<double>(Clock::now() - start_).count();
      show(fmt::format("TTFT: {:.2f} ms\nTPS:  {:.2f} tokens/s ({} tokens in {:.2f}s)\n",
                       std::chrono::duration<double, std::milli>(*first_ - start_).count(),
                       static_cast<double>(tokens_) / seconds, tokens_, seconds));
    }
    return std::move(text_);
  }

 private:
  void print(const std::string& piece, bool reasoning) {
    if (piece.empty()) return;
    if (!first_) first_ = Clock::now();
    if (std::exchange(reasoning_, reasoning) != reasoning) show(reasoning ? "<think>\n" : "\n</think>\n");
    if (!reasoning) text_ += piece;
    show(piece);
  }

  Clock::time_point start_ = Clock::now();
  std::optional<Clock::time_point> first_;
  bool reasoning_ = false;
  int64_t tokens_ = 0;
  std::string text_;
};

class Client {
 public:
  explicit Client(const ClientOptions& options) : options_(options), model_(options.model) {
    const auto url = checkpoint::Url::parse(options.url);
    if (!url) fail("--url must be an http or https URL, such as {}", ClientOptions().url);
    base_ = *url;
    if (std::ranges::any_of(options.api_key, [](unsigned char c) { return c < ' '; })) {
      fail("the API key holds a control character, such as a line's end");
    }
    if (options.system_prompt) add_message(messages_, "system", *options.system_prompt);
    if (!model_.empty()) return;
    HttpResponse response = send("models", "");
    const std::vector<Json> models = Json::parse(read_body(response), "the server's list of models")["data"].items();
    if (models.empty()) fail("the server lists no model; --model-name can name one");
    model_ = models.front()["id"].string();
  }

  const std::string& model() const { return model_; }

  // A turn that fails leaves the conversation as it was.
  void ask(const std::string& input) {
    if (!options_.chat) {
      generate("completions", R"("prompt":)" + json_string(input));
      return;
    }
    std::string messages = messages_;
    add_message(messages, "user", input);
    add_message(messages, "assistant", generate("chat/completions", fmt::format(R"("messages":[{}])", messages)));
    messages_ = std::move(messages);
  }

 private:
  static void add_message(std::string& messages, std::string_view role, std::string_view content) {
    next_item(messages) += fmt::format(R"({{"role":"{}","content":{}}})", role, json_string(content));
  }

  HttpResponse send(std::string_view route, std::string body) const {
    checkpoint::HttpRequest request{.url = base_, .timeout = kTimeout, .body = std::move(body)};
    std::string& target = request.url.target;
    const size_t path_end = std::min(target.find('?'), target.size());
    target.insert(path_end, fmt::format("{}{}", target.substr(0, path_end).ends_with('/') ? "" : "/", route));
    if (!request.body.empty()) request.headers.emplace_back("Content-Type", "application/json");
    if (!base_.credentials.empty()) {
      request.headers.emplace_back("Authorization", checkpoint::basic_authorization(base_.credentials));
    } else if (!options_.api_key.empty()) {
      request.headers.emplace_back("Authorization", "Bearer " + options_.api_key);
    }
    HttpResponse response(request);
    if (const int status = response.status(); status != 200) {
      const bool no_version = status == 404 && base_.target.find("/v1") == std::string::npos;
      const char* hint = status == 401 ? " (--api-key gives the key)" : no_version ? " (--url ends in /v1)" : "";
      fail("{}{} answered {}: {}{}", base_.origin(), target.substr(0, target.find('?')), status,
           error_message(read_body(response)), hint);
    }
    return response;
  }

  std::string generate(std::string_view route, const std::string& input) const {
    std::string body = fmt::format(R"({{"model":{},"stream":true,{})", json_string(model_), input);
    if (options_.max_tokens) body += fmt::format(R"(,"max_tokens":{})", *options_.max_tokens);
    if (options_.stats) body += R"(,"stream_options":{"include_usage":true})";

    ReplyPrinter printer;
    HttpResponse response = send(route, body + "}");
    bool done = false;
    read_lines(response, [&](std::string_view line) {
      if (!line.starts_with("data:")) return;
      line.remove_prefix(line.starts_with("data: ") ? 6 : 5);
      done = line == "[DONE]";
      if (done) return;
      const Json chunk = Json::parse(line, "the server's stream");
      if (chunk["error"]) fail("the server gave up: {}", error_message(std::string(line)));
      printer.take(chunk);
    });
    if (!done) fail("the server's stream ended before the reply did");
    return printer.finish(options_.stats);
  }

  const ClientOptions& options_;
  checkpoint::Url base_;
  std::string model_;
  std::string messages_;  // the items of a JSON list
};

}  // namespace

void run_client(const ClientOptions& options) {
  Client client(options);
  show(fmt::format("Using model: {}\n", client.model()));
  if (options.quick) return client.ask(*options.quick);

  const bool terminal = ::isatty(STDIN_FILENO) != 0;
  if (terminal) show(fmt::format("Type a {} on each line. Ctrl-D ends.\n", options.chat ? "message" : "prompt"));
  for (std::string line;;) {
    if (terminal) show("> ");
    if (!std::getline(std::cin, line)) break;
    if (line.ends_with('\r')) line.pop_back();
    if (line.empty()) continue;
    try {
      client.ask(line);
    } catch (const Error& error) {
      if (!terminal) throw;
      fmt::print(stderr, "quire: error: {}\n", error.what());
    }
  }
  if (terminal) show("\n");
}

}  // namespace quire
