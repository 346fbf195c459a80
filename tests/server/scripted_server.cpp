// The real frontend and server over a scripted model:
//
//     scripted_server TOKENIZER_FOLDER [--flag VALUE]...
//
// The flags are named where they are read. A list is separated by commas, and a switch takes 0 or 1.
// A greedy request gets its own prompt back, over and over; any other gets a hash of its history and its sampling
// parameters. Each line on standard input is answered with the engine's counts.

#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>
#include <map>
#include <sstream>
#include <string>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "server/server.h"
#include "support/scripted_executor.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace quire {
namespace {

// A prompt that starts with one of these goes wrong at its fourth output token.
constexpr Token kNanTrigger = 3;
constexpr Token kFaultTrigger = 4;

bool triggered(const ScriptedExecutor::Context& context, Token trigger) {
  return context.history.front() == trigger && std::ssize(context.history) - context.given == 3;
}

ScriptedExecutor::Script script(int vocab_size, std::chrono::milliseconds step) {
  return {.next_token =
              [=](const ScriptedExecutor::Context& context) {
                if (triggered(context, kFaultTrigger)) fail("the scripted device was lost");
                if (context.sampling.temperature == 0) return context.history[context.history.size() - context.given];
                return ScriptedExecutor::default_token(context.history, context.sampling, vocab_size);
              },
          .fails = [](const ScriptedExecutor::Context& context) { return triggered(context, kNanTrigger); },
          .duration = [=](const StepPlan&) { return step; }};
}

void report_counts(const Engine& engine) {
  // Not through stdio, whose lock this thread would hold against the flush at exit.
  for (char byte = 0; read(STDIN_FILENO, &byte, 1) == 1;) {
    if (byte != '\n') continue;
    const EngineStats stats = engine.stats();
    fmt::println(R"({{"running": {}, "waiting": {}, "used_blocks": {}, "steps": {}, "output_tokens": {}}})",
                 stats.running, stats.waiting, stats.used_blocks, stats.steps, stats.output_tokens);
    std::fflush(stdout);
  }
}

class Flags {
 public:
  explicit Flags(std::map<std::string, std::string> values) : values_(std::move(values)) {}

  // Leaves `target` as it is if the flag was not given.
  template <class T>
  void read(const std::string& name, T& target) {
    const auto flag = values_.extract(name);
    if (!flag) return;
    if constexpr (std::is_same_v<T, std::string>) {
      target = flag.mapped();
    } else if constexpr (std::is_same_v<T, std::vector<std::string>>) {
      target.clear();
      std::istringstream items(flag.mapped());
      for (std::string item; std::getline(items, item, ',');) target.push_back(item);
    } else {
      target = static_cast<T>(std::stoll(flag.mapped()));
    }
  }

  void check_all_read() const {
    if (!values_.empty()) fail("There is no flag {}", values_.begin()->first);
  }

 private:
  std::map<std::string, std::string> values_;
};

ServerConfig server_config(Flags& flags) {
  ServerConfig config{.port = 0,
                      .model = "scripted/model",
                      .model_names = {"scripted", "alias"},
                      .reply = {.prompt_tokens_details = true}};
  flags.read("--host", config.host);
  flags.read("--port", config.port);
  flags.read("--uds", config.uds);
  flags.read("--served-model-name", config.model_names);
  flags.read("--keep-alive", config.keep_alive_seconds);
  flags.read("--access-log", config.access_log);
  flags.read("--unlogged-paths", config.unlogged_paths);
  flags.read("--api-key", config.api_keys);
  flags.read("--allowed-origins", config.cors.origins);
  flags.read("--allowed-methods", config.cors.methods);
  flags.read("--allowed-headers", config.cors.headers);
  flags.read("--allow-credentials", config.cors.credentials);
  flags.read("--ssl-certfile", config.tls.certfile);
  flags.read("--ssl-keyfile", config.tls.keyfile);
  flags.read("--ssl-ca-certs", config.tls.ca_certs);
  flags.read("--ssl-cert-reqs", config.tls.cert_reqs);
  flags.read("--ssl-ciphers", config.tls.ciphers);
  flags.read("--root-path", config.root_path);
  flags.read("--request-id-headers", config.request_id_headers);
  flags.read("--dev-mode", config.dev_mode);
  flags.read("--force-include-usage", config.reply.force_include_usage);
  flags.read("--return-tokens-as-token-ids", config.reply.return_tokens_as_token_ids);
  flags.read("--stats-ms", config.stats_interval);
  flags.read("--shutdown-timeout", config.shutdown_timeout_seconds);
  flags.read("--total-body-bytes", config.limits.total_body_bytes);
  flags.read("--total-unread-bytes", config.limits.total_unread_bytes);
  flags.read("--connections", config.limits.connections);
  flags.read("--stall-ms", config.limits.stall);
  return config;
}

FrontendConfig frontend_config(Flags& flags) {
  FrontendConfig config;
  flags.read("--max-num-queued-reqs", config.engine.max_num_queued_reqs);
  flags.read("--step-timeout-ms", config.engine.step_timeout);
  flags.read("--tool-call-parser", config.chat.tool_call_parser);
  flags.read("--reasoning-parser", config.chat.reasoning_parser);
  flags.read("--trust-request-chat-template", config.chat.trust_request_chat_template);
  flags.read("--log-requests", config.log_requests);
  flags.read("--log-outputs", config.log_outputs);
  config.chat.enable_auto_tool_choice = !config.chat.tool_call_parser.empty();
  return config;
}

void serve(const std::string& folder, Flags flags) {
  Server server(server_config(flags));
  const FrontendConfig config = frontend_config(flags);
  const Tokenizer tokenizer(folder);
  std::string template_folder = folder;
  std::chrono::milliseconds step{0};
  Capacity capacity{.rows = 64,
                    .step_tokens = 8192,
                    .model_len = 32768,
                    .blocks = 16384,
                    .depth = 2,
                    .vocab_size = tokenizer.vocab_size(),
                    .max_logprobs = 20,
                    .groups = {{.layers = 1, .block_tokens = 64}}};
  flags.read("--template-folder", template_folder);
  flags.read("--step-ms", step);
  flags.read("--rows", capacity.rows);
  flags.read("--step-tokens", capacity.step_tokens);
  flags.read("--blocks", capacity.blocks);
  flags.check_all_read();

  const ChatTemplate chat_template = ChatTemplate::load(template_folder);
  ScriptedExecutor executor(capacity, script(tokenizer.vocab_size(), step));
  Frontend frontend(tokenizer, chat_template, executor, config);
  std::thread(report_counts, std::cref(frontend.engine())).detach();
  server.run(frontend);
}

}  // namespace
}  // namespace quire

int main(int argc, char** argv) {
  try {
    if (argc % 2 != 0) quire::fail("Give a tokenizer's folder, then flags with values");
    std::map<std::string, std::string> flags;
    for (int i = 2; i < argc; i += 2) flags[argv[i]] = argv[i + 1];
    quire::serve(argv[1], quire::Flags(std::move(flags)));
    return 0;
  } catch (const std::exception& error) {
    quire::log::error("{}", error.what());
    return 1;
  }
}
