#include "app/model_source.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/files.h"
#include "checkpoint/hub.h"

namespace quire {
namespace {

namespace fs = std::filesystem;

HubOptions hub_options(const ModelSource& source, HubOptions::Files files) {
  return {.revision = source.revision,
          .download_dir = source.download_dir,
          .token = source.hf_token,
          .files = files,
          .format = source.format};
}

// Empty if the tokenizer is the model's own.
fs::path locate_tokenizer(const ModelSource& source) {
  if (source.tokenizer.empty() && source.tokenizer_revision.empty()) return {};
  HubOptions hub = hub_options(source, HubOptions::Files::tokenizer);
  if (!source.tokenizer_revision.empty()) hub.revision = source.tokenizer_revision;
  return locate_model(source.tokenizer.empty() ? source.model : source.tokenizer, hub);
}

// Takes `model` as the model's folder, unless the small files show that it cannot run.
ModelFolders checked(const ModelSource& source, const fs::path& model, const fs::path& tokenizer, bool has_weights) {
  const Checkpoint without_weights(model, {.hf_overrides = source.hf_overrides, .weights = false});
  ModelFolders folders{.model = model, .tokenizer = tokenizer.empty() ? model : tokenizer, .has_weights = has_weights};
  if (!checkpoint::holds_tokenizer(folders.tokenizer)) {
    fail("{} has no tokenizer.json, nor vocab.json with merges.txt; --tokenizer can name another folder or Hub id",
         folders.tokenizer.string());
  }
  return folders;
}

// In any format, so that one which Quire cannot read is refused as it is for `serve`.
bool holds_weights(const fs::path& folder) {
  constexpr std::array kEndings{".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx"};
  return std::ranges::any_of(checkpoint::list_folder(folder), [&](const std::string& name) {
    return std::ranges::any_of(kEndings, [&](const char* ending) { return name.ends_with(ending); });
  });
}

// `serve` would fetch what a Hub snapshot lacks, so a part of the weights is no fault there.
bool holds_all_weights(const fs::path& snapshot, LoadFormat format) {
  return std::ranges::all_of(checkpoint::weight_files(snapshot, format),
                             [&](const std::string& name) { return checkpoint::is_file(snapshot / name); });
}

}  // namespace

ModelFolders locate(const ModelSource& source) {
  // The small download goes first, so that a wrong name does not wait for the weights.
  const fs::path tokenizer = locate_tokenizer(source);
  const auto check = [&](const fs::path& model) { return checked(source, model, tokenizer, !source.random_weights); };
  HubOptions hub = hub_options(source, source.random_weights ? HubOptions::Files::tokenizer : HubOptions::Files::all);
  hub.before_weights = check;
  return check(locate_model(source.model, hub));
}

ModelFolders locate_without_weights(const ModelSource& source) {
  const fs::path tokenizer = locate_tokenizer(source);
  const fs::path model = locate_model(source.model, hub_options(source, HubOptions::Files::tokenizer));
  const bool local = model == source.model;
  const bool stored = local ? holds_weights(model) : holds_all_weights(model, source.format);
  if (local && !stored && tokenizer.empty() && !checkpoint::holds_tokenizer(model)) return {.model = model};
  return checked(source, model, tokenizer, stored && !source.random_weights);
}

CheckpointOptions checkpoint_options(const ModelSource& source, const ModelFolders& folders) {
  return {.hf_overrides = source.hf_overrides, .weights = folders.has_weights, .format = source.format};
}

}  // namespace quire
