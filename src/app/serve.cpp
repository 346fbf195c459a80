#include "app/serve.h"

#include <future>
#include <memory>
#include <optional>
#include <utility>

#include "app/load.h"
#include "base/error.h"
#include "base/log.h"
#include "base/version.h"
#include "checkpoint/checkpoint.h"
#include "frontend/frontend.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace quire {
namespace {

FrontendConfig frontend_config(const ServeOptions& options, const std::filesystem::path& folder) {
  const GenerationConfig generation = read_generation_config(folder, {.source = options.generation_config,
                                                                      .overrides = options.override_generation_config,
                                                                      .hf_overrides = options.source.hf_overrides});
  FrontendConfig config{.eos_tokens = generation.eos_ids,
                        .seed = options.seed,
                        .engine = {.prefix_caching = options.model.enable_prefix_caching,
                                   .chunked_prefill = options.model.enable_chunked_prefill}};
  SamplingDefaults& sampling = config.sampling;
  sampling.temperature = generation.temperature.value_or(sampling.temperature);
  sampling.top_k = generation.top_k.value_or(sampling.top_k);
  sampling.top_p = generation.top_p.value_or(sampling.top_p);
  sampling.min_p = generation.min_p.value_or(sampling.min_p);
  sampling.repetition_penalty = generation.repetition_penalty.value_or(sampling.repetition_penalty);
  (generation.max_new_tokens_is_cap ? sampling.max_tokens_cap : sampling.max_tokens) = generation.max_new_tokens;
  return config;
}

}  // namespace

void serve(const ServeOptions& options) {
  // All that can refuse within milliseconds comes before the weights.
  Server server(options.server);
  const ModelFolders folders = locate(options.source);
  std::optional<Checkpoint> checkpoint(std::in_place, folders.model,
                                       CheckpointOptions{.hf_overrides = options.source.hf_overrides});
  const FrontendConfig config = frontend_config(options, folders.model);
  if (!std::filesystem::exists(folders.tokenizer / "tokenizer.json")) {
    fail("{} has no tokenizer.json; --tokenizer can name a folder or a Hub id that has one",
         folders.tokenizer.string());
  }
  const ChatTemplate chat_template = ChatTemplate::load(folders.tokenizer, options.chat_template);

  log::info("Quire {} is loading {}", version(), options.source.model);
  auto pending_tokenizer = std::async(std::launch::async, [&] { return Tokenizer(folders.tokenizer); });
  const std::unique_ptr<Executor> executor = load_executor(*checkpoint, options.model);
  checkpoint.reset();
  const Tokenizer tokenizer = pending_tokenizer.get();

  Frontend frontend(tokenizer, chat_template, *executor, config);
  server.run(frontend);
}

}  // namespace quire
