#include "models/models.h"

#include "base/log.h"
#include "models/llama.h"

namespace quire {

std::unique_ptr<Model> load_model(Backend& backend, const Checkpoint& checkpoint, const Precision& precision) {
  Loader loader(backend, checkpoint, precision);
  const Family family = checkpoint.config().family;
  std::unique_ptr<Model> model;
  switch (family) {
    case Family::llama:
    case Family::mistral:
    case Family::qwen2: model = load_llama(loader, {}); break;
    case Family::qwen3: model = load_llama(loader, {.qk_norm = true}); break;
  }
  loader.finish();

  if (family == Family::qwen2 && precision.cache_dtype == DType::e4m3) {
    log::warning(
        "Qwen2 models have very large keys, which an FP8 cache can round too coarsely for sensible text. Measure it "
        "with `quire perplexity MODEL FILE --compare \"--kv-cache-dtype fp8\"`");
  }
  return model;
}

}  // namespace quire
