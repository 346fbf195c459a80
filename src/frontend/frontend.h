#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/engine.h"

namespace quire {

class ChatTemplate;
class Tokenizer;
class Listener;
struct GenerationRequest;

// What a request gets when it does not say: the model's generation_config.json, with the user's overrides applied.
struct SamplingDefaults {
  float temperature = 1;
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  std::optional<int> max_tokens;      // for a request that sets no limit
  std::optional<int> max_tokens_cap;  // shortens every request

  // Not applied: the frontend warns at start of any that is not neutral.
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
};

struct FrontendConfig {
  std::vector<Token> eos_tokens;  // those of generation_config.json and config.json; the tokenizer's own is added
  SamplingDefaults sampling;
  uint64_t seed = 0;  // of the seeds drawn for requests that bring none
  EngineConfig engine;
};

// Text in, text out. It owns the engine, a pool that renders and tokenizes, and one thread that turns the engine's
// tokens into text. Every method may be called from any thread, and returns at once.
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

  // Ends every open generation, and every later one, with Failure::Kind::unavailable.
  void close();

  // `handler` runs once if the engine dies, after every open generation has been told; at once if it is dead already.
  // It replaces the one before, which has ended when this returns.
  void on_fault(std::function<void(const std::string& reason)> handler);

  const Engine& engine() const;

 private:
  class Pipeline;
  std::unique_ptr<Pipeline> pipeline_;
};

}  // namespace quire
