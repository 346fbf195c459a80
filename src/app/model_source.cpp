#include "app/model_source.h"

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/hub.h"

namespace quire {

ModelFolders locate(const ModelSource& source) {
  HubOptions hub{.revision = source.revision, .download_dir = source.download_dir, .token = source.hf_token};
  ModelFolders folders;
  // The small download goes first, so that a wrong name does not wait for the weights.
  if (!source.tokenizer.empty() || !source.tokenizer_revision.empty()) {
    HubOptions tokenizer_hub = hub;
    tokenizer_hub.files = HubOptions::Files::tokenizer;
    if (!source.tokenizer_revision.empty()) tokenizer_hub.revision = source.tokenizer_revision;
    folders.tokenizer = locate_model(source.tokenizer.empty() ? source.model : source.tokenizer, tokenizer_hub);
  }
  const auto check = [&](const std::filesystem::path& model) {
    const Checkpoint without_weights(model, {.hf_overrides = source.hf_overrides, .weights = false});
    const std::filesystem::path& tokenizer = folders.tokenizer.empty() ? model : folders.tokenizer;
    if (!exists(tokenizer / "tokenizer.json")) {
      fail("{} has no tokenizer.json; --tokenizer can name a folder or a Hub id that has one", tokenizer.string());
    }
  };
  hub.before_weights = check;
  if (source.random_weights) hub.files = HubOptions::Files::tokenizer;
  folders.model = locate_model(source.model, hub);
  check(folders.model);
  if (folders.tokenizer.empty()) folders.tokenizer = folders.model;
  return folders;
}

CheckpointOptions checkpoint_options(const ModelSource& source) {
  return {.hf_overrides = source.hf_overrides, .weights = !source.random_weights};
}

}  // namespace quire
