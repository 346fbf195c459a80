#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "checkpoint/load_format.h"

namespace quire {

struct HubOptions {
  enum class Files : uint8_t {
    all,
    tokenizer,  // all but the weights: the tokenizer, the chat templates and the configuration
  };

  std::string revision;      // a branch, a tag or a commit; empty is "main"
  std::string download_dir;  // the cache; empty is the one that huggingface_hub uses
  std::string token;         // empty is HF_TOKEN, or the one that `hf auth login` stored
  Files files = Files::all;
  LoadFormat format = LoadFormat::any;
  // Optional. Gets the folder once all but the weights is there, and may throw to spare the user their download.
  std::function<void(const std::filesystem::path&)> before_weights;
};

// The folder that holds `model`, which is a folder already or a Hub id such as "Qwen/Qwen3-0.6B". Downloads what the
// Hugging Face cache lacks, and shows progress on standard error.
std::filesystem::path locate_model(const std::string& model, const HubOptions& options = {});

}  // namespace quire
