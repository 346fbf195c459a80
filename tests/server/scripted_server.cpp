// The real frontend and server over a scripted model:
//
//     scripted_server TOKENIZER_FOLDER [--host H] [--port P] [--rows N] [--step-tokens N] [--step-ms N]
//                     [--keep-alive SECONDS] [--template-folder FOLDER]
//
// A greedy request gets its own prompt back, over and over; any other gets a hash of its history and its sampling
// parameters. Each line on standard input is answered with the engine's counts.

#include <fmt/format.h>

#include <cstdio>
#include <map>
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
  for (int byte = std::getchar(); byte != EOF; byte = std::getchar()) {
    if (byte != '\n') continue;
    const EngineStats stats = engine.stats();
    fmt::println(R"({{"running": {}, "waiting": {}, "used_blocks": {}, "steps": {}, "output_tokens": {}}})",
                 stats.running, stats.waiting, stats.used_blocks, stats.steps, stats.output_tokens);
    std::fflush(stdout);
  }
}

void serve(const std::string& folder, std::map<std::string, std::string> flags) {
  flags.insert(
      {{"--port", "0"}, {"--rows", "64"}, {"--step-tokens", "8192"}, {"--step-ms", "0"}, {"--keep-alive", "75"}});
  flags.emplace("--template-folder", folder);
  Server server({.host = flags["--host"],
                 .port = std::stoi(flags["--port"]),
                 .model = "scripted/model",
                 .model_names = {"scripted", "alias"},
                 .keep_alive_seconds = std::stoi(flags["--keep-alive"]),
                 .reply = {.prompt_tokens_details = true}});
  const Tokenizer tokenizer(folder);
  const ChatTemplate chat_template = ChatTemplate::load(flags["--template-folder"]);
  ScriptedExecutor executor({.rows = std::stoi(flags["--rows"]),
                             .step_tokens = std::stoi(flags["--step-tokens"]),
                             .model_len = 32768,
                             .blocks = 16384,
                             .depth = 2,
                             .vocab_size = tokenizer.vocab_size(),
                             .max_logprobs = 20,
                             .groups = {{.layers = 1, .block_tokens = 64}}},
                            script(tokenizer.vocab_size(), std::chrono::milliseconds(std::stoi(flags["--step-ms"]))));
  Frontend frontend(tokenizer, chat_template, executor, {});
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
    quire::serve(argv[1], std::move(flags));
    return 0;
  } catch (const std::exception& error) {
    quire::log::error("{}", error.what());
    return 1;
  }
}
