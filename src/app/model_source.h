#pragma once

#include <filesystem>
#include <string>

#include "checkpoint/load_format.h"

namespace quire {

struct CheckpointOptions;

// Where a model's files come from. An empty value is the default.
struct ModelSource {
  std::string model;      // a folder or a Hub id
  std::string tokenizer;  // the same, if it is not the model's own
  std::string revision;
  std::string tokenizer_revision;
  std::string download_dir;
  std::string hf_token;
  std::string hf_overrides;     // a JSON object
  bool random_weights = false;  // no weight file is fetched or read
  LoadFormat format = LoadFormat::any;
};

struct ModelFolders {
  std::filesystem::path model;
  std::filesystem::path tokenizer;
  bool has_weights = false;  // and they are to be used
};

// Downloads what the cache lacks. A model that Quire cannot run is refused before its weights are fetched.
ModelFolders locate(const ModelSource& source);

// The same, but no weight file is fetched or has to be there. A folder with neither weights nor a tokenizer passes too,
// with `tokenizer` empty.
ModelFolders locate_without_weights(const ModelSource& source);

CheckpointOptions checkpoint_options(const ModelSource& source, const ModelFolders& folders);

}  // namespace quire
