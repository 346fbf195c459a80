#include "app/client.h"

#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <iostream>
#include <utility>

#include "app/api_client.h"
#include "server/json_text.h"

namespace quire {
namespace {

using checkpoint::Json;
using Clock = std::chrono::steady_clock;

void show(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail("cannot write to standard output");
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
  explicit Client(const ClientOptions& options)
      : options_(options), api_(parse_url(options.url), options.api_key), model_(options.model) {
    if (options.system_prompt) add_message(messages_, "system", *options.system_prompt);
    if (!model_.empty()) return;
    std::vector<Json> models;
    with_hint([&] { models = api_.call("models")["data"].items(); });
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

  static checkpoint::Url parse_url(const std::string& text) {
    const auto url = checkpoint::Url::parse(text);
    if (!url) fail("--url must be an http or https URL, such as {}", ClientOptions().url);
    return *url;
  }

  void with_hint(FunctionRef<void()> call) const {
    try {
      call();
    } catch (const Refused& error) {
      const bool no_version = error.status() == 404 && parse_url(options_.url).target.find("/v1") == std::string::npos;
      fail("{}{}", error.what(),
           error.status() == 401 ? " (--api-key gives the key)"
           : no_version          ? " (--url ends in /v1)"
                                 : "");
    }
  }

  std::string generate(std::string_view route, const std::string& input) const {
    std::string body = fmt::format(R"({{"model":{},"stream":true,{})", json_string(model_), input);
    if (options_.max_tokens) body += fmt::format(R"(,"max_tokens":{})", *options_.max_tokens);
    if (options_.stats) body += R"(,"stream_options":{"include_usage":true})";

    ReplyPrinter printer;
    with_hint([&] { api_.stream(route, body + "}", [&](const Json& chunk) { printer.take(chunk); }); });
    return printer.finish(options_.stats);
  }

  const ClientOptions& options_;
  ApiClient api_;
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
