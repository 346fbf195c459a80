#include "models/models.h"

#include "layers/key_probe.h"
#include "models/llama.h"

namespace quire {

std::unique_ptr<Model> load_model(Backend& backend, const Checkpoint& checkpoint, const Precision& precision) {
  Loader loader(backend, checkpoint, precision);
  std::unique_ptr<Model> model;
  switch (checkpoint.config().family) {
    case Family::llama:
    case Family::mistral:
    case Family::qwen2: model = load_llama(loader, {}); break;
    case Family::qwen3: model = load_llama(loader, {.qk_norm = true}); break;
  }
  loader.finish();
  if (!precision.dry) probe_keys(backend, *model);
  return model;
}

}  // namespace quire
