#include "app/model_source.h"

#include "checkpoint/hub.h"

namespace quire {

ModelFolders locate(const ModelSource& source) {
  const HubOptions hub{.revision = source.revision, .download_dir = source.download_dir, .token = source.hf_token};
  ModelFolders folders;
  // The small download goes first, so that a wrong name does not wait for the weights.
  if (!source.tokenizer.empty() || !source.tokenizer_revision.empty()) {
    HubOptions tokenizer_hub = hub;
    tokenizer_hub.files = HubOptions::Files::tokenizer;
    if (!source.tokenizer_revision.empty()) tokenizer_hub.revision = source.tokenizer_revision;
    folders.tokenizer = locate_model(source.tokenizer.empty() ? source.model : source.tokenizer, tokenizer_hub);
  }
  folders.model = locate_model(source.model, hub);
  if (folders.tokenizer.empty()) folders.tokenizer = folders.model;
  return folders;
}

}  // namespace quire
