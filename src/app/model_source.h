#pragma once

#include <filesystem>
#include <string>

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
};

struct ModelFolders {
  std::filesystem::path model;
  std::filesystem::path tokenizer;
};

// Downloads what the cache lacks. A model that Quire cannot run is refused before its weights are fetched.
ModelFolders locate(const ModelSource& source);

CheckpointOptions checkpoint_options(const ModelSource& source);

}  // namespace quire
