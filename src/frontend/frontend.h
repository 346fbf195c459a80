#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "engine/engine.h"
#include "frontend/generation.h"
#include "frontend/observer.h"

namespace quire {

class Tokenizer;

// What a request gets when it does not say: the model's generation_config.json, with the user's overrides applied.
struct SamplingDefaults {
  float temperature = 1;
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  std::optional<int> max_tokens;      // for a request that sets no limit
  std::optional<int> max_tokens_cap;  // shortens every request
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  bool skip_special_tokens = true;
};

// The flags for conversations, under their names.
struct ChatConfig {
  std::string tool_call_parser;  // or empty
  std::string reasoning_parser;  // or empty
  bool enable_auto_tool_choice = false;
  bool exclude_tools_when_tool_choice_none = false;
  std::string tool_strict_level = "auto";      // auto, function or parameter
  std::string content_format = "auto";         // --chat-template-content-format: auto, string or openai
  std::string default_template_kwargs = "{}";  // --default-chat-template-kwargs, a JSON object
  bool trust_request_chat_template = false;
  // --reasoning-config: what a thinking budget looks for and forces, if not the reasoning parser's markers.
  std::string reasoning_start;
  std::string reasoning_end;
};

// --structured-outputs-config.
struct StructuredOutputsConfig {
  bool disable_any_whitespace = false;
  bool disable_additional_properties = false;
  bool enable_in_reasoning = false;  // the grammar holds from the first token
};

struct FrontendConfig {
  std::vector<Token> eos_tokens;  // those of generation_config.json and config.json; the tokenizer's own is added
  SamplingDefaults sampling;
  uint64_t seed = 0;  // of the seeds drawn for requests that bring none
  EngineConfig engine;
  ChatConfig chat;
  StructuredOutputsConfig structured_outputs;
  int max_stop_strings = 4;
  int stream_interval = 1;
  bool log_requests = false;       // a line for each request; at the debug level, with its prompt
  bool log_outputs = false;        // a line with each finished choice's text
  std::optional<int> max_log_len;  // characters of a prompt or an output in the log
  // Work that waits for a pool or is on it. Past either bound, more is refused as `unavailable`.
  int max_pending_requests = 16384;
  size_t max_pending_bytes = size_t{1} << 30;
};

// Throws Error for an unknown name or a value out of range. It needs no model, so call it before loading one.
void check_frontend_config(const FrontendConfig& config);

template <class T>
using Outcome = std::variant<T, Failure>;

// Text in, text out. It owns the engine, a pool that renders and tokenizes, another that compiles grammars, and one
// thread that turns the engine's tokens into text. Every method may be called from any thread, and returns at once.
class Frontend {
 public:
  using GenerationId = uint64_t;

  // All three must outlive the frontend.
  Frontend(const Tokenizer& tokenizer, const ChatTemplate& chat_template, Executor& executor,
           const FrontendConfig& config);
  ~Frontend();

  // Whatever happens, a refusal included, is told to `listener`.
  GenerationId generate(GenerationRequest request, std::shared_ptr<Listener> listener);

  // Stops the work and drops the listener, which may still get a call that was under way. A finished id is ignored.
  void cancel(GenerationId id);

  // These two call `done` once, on any thread, and it must not wait. A prompt of any length is taken.
  void tokenize(Prompt prompt, std::optional<bool> add_special_tokens,
                const std::function<void(Outcome<std::vector<Token>>)>& done);
  void detokenize(std::vector<Token> tokens, const std::function<void(Outcome<std::string>)>& done);

  // Generations that have been asked for and whose listener has not had its last call.
  int open_generations() const;

  // Every later generation ends with Failure::Kind::unavailable; the open ones go on.
  void drain();

  // Ends every open generation, and every later one, with Failure::Kind::unavailable.
  void close();

  // `handler` runs once if the engine dies, after every open generation has been told; at once if it is dead already.
  // It replaces the one before, which has ended when this returns.
  void on_fault(std::function<void(const std::string& reason)> handler);

  // Replaces the one before; null removes it. The frontend may hold it until its own end.
  void observe(std::shared_ptr<Observer> observer);

  const Tokenizer& tokenizer() const;
  const Engine& engine() const;
  Engine& engine();

 private:
  class Pipeline;
  std::unique_ptr<Pipeline> pipeline_;
};

}  // namespace quire
