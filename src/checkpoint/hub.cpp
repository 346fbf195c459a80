#include "checkpoint/hub.h"

#include <algorithm>
#include <array>

#include "base/log.h"
#include "checkpoint/files.h"
#include "checkpoint/hub/download.h"
#include "checkpoint/hub/environment.h"

namespace quire {
namespace {

namespace fs = std::filesystem;
using namespace checkpoint;
using Names = std::vector<std::string>;

constexpr std::string_view kTemplateFolder = "additional_chat_templates/";
constexpr std::array kSmallFiles = {
    kConfigFile,          "generation_config.json", "hf_quant_config.json", "quantize_config.json",
    kTokenizerFile,       "tokenizer_config.json",  "added_tokens.json",    "special_tokens_map.json",
    "chat_template.json", "chat_template.jinja",
};

bool is_repo_id(const std::string& text) {
  return is_inner_path(text) && percent_encode(text, "/") == text && std::ranges::count(text, '/') <= 1 &&
         text.find('~') == std::string::npos && text.find("--") == std::string::npos;
}

bool has(const Names& names, std::string_view name) { return std::ranges::find(names, name) != names.end(); }

Names small_files(const Names& listed) {
  Names names;
  for (const std::string& name : listed) {
    const bool is_template = name.starts_with(kTemplateFolder) && name.ends_with(".jinja") && is_inner_path(name);
    const bool is_vocabulary = std::ranges::count(kVocabularyFiles, name) > 0 && !has(listed, kTokenizerFile);
    if (is_template || is_vocabulary || std::ranges::count(kSmallFiles, name) > 0) names.push_back(name);
  }
  return names;
}

// A Hub id at one revision.
class HubModel {
 public:
  HubModel(const std::string& repo, const HubOptions& options)
      : repo_(repo),
        options_(options),
        revision_(options.revision.empty() ? "main" : options.revision),
        weights_(options.files == HubOptions::Files::all),
        cache_(options.download_dir, repo) {
    if (!is_inner_path(revision_)) fail("the revision {} is not a branch, a tag or a commit", revision_);
    cached_commit_ = cache_.commit_of(revision_);
  }

  fs::path locate() const {
    const std::string lack = cache_lacks();
    const auto cached = [&] { return cache_.snapshot(*cached_commit_); };
    if (variable_is_true({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})) {
      if (lack.empty()) return cached();
      fail("cannot get {}: HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set, and the cache in {} lacks {}", repo_,
           cache_.root().string(), lack);
    }
    if (lack.empty() && is_commit(revision_) && cache_is_certain()) return cached();
    try {
      return fetch(!lack.empty());
    } catch (const Unavailable& error) {
      if (!lack.empty()) fail("cannot get {}: {}", repo_, error.what());
      log::warning("Using the cached copy of {}: {}", repo_, error.what());
      return cached();
    }
  }

 private:
  // Something that is known to be needed and is not there, or nothing.
  std::string cache_lacks() const {
    if (!cached_commit_ || !fs::is_directory(cache_.snapshot(*cached_commit_))) return "its revision " + revision_;
    const fs::path snapshot = cache_.snapshot(*cached_commit_);
    Names needed = small_files(cache_.listing(*cached_commit_).value_or(Names()));
    if (weights_) {
      needed.emplace_back(kConfigFile);
      for (std::string& name : weight_files(snapshot, options_.format)) needed.push_back(std::move(name));
    }
    const auto absent = std::ranges::find_if(needed, [&](const auto& name) { return !is_file(snapshot / name); });
    return absent == needed.end() ? "" : *absent;
  }

  // Whether every optional file that the snapshot lacks is known not to exist.
  bool cache_is_certain() const {
    if (cache_.listing(*cached_commit_)) return true;
    const fs::path snapshot = cache_.snapshot(*cached_commit_);
    const auto is_known = [&](const char* name) {
      return is_file(snapshot / name) || cache_.is_marked_absent(*cached_commit_, name);
    };
    return std::ranges::all_of(kSmallFiles, is_known) &&
           (is_file(snapshot / kTokenizerFile) || std::ranges::all_of(kVocabularyFiles, is_known));
  }

  // Without `patience` the Hub gets one try to answer, so that a start from the cache is not held up.
  fs::path fetch(bool patience) const {
    const HubClient hub(repo_, options_.token);
    Listing listing;
    const auto list = [&] { listing = hub.list(revision_); };
    patience ? with_retries(list) : list();
    const auto& [commit, listed] = listing;
    fs::path snapshot = cache_.snapshot(commit);

    Names names = small_files(listed);
    if (names.empty() || (weights_ && !has(listed, kConfigFile))) {
      refuse_contents(repo_, weights_ ? kConfigFile : kTokenizerFile, listed);
    }
    const std::string entry = choose_weights(listed, options_.format);
    if (weights_ && entry.empty()) refuse_weights(repo_, options_.format, listed);
    if (weights_ && is_index(entry)) names.push_back(entry);
    download(hub, cache_, commit, names, "the configuration and tokenizer of " + repo_);
    const auto mark_if_absent = [&](const char* name) {
      if (!has(listed, name)) cache_.mark_absent(commit, name);
    };
    std::ranges::for_each(kSmallFiles, mark_if_absent);
    std::ranges::for_each(kVocabularyFiles, mark_if_absent);

    if (weights_) {
      if (options_.before_weights) options_.before_weights(snapshot);
      names = is_index(entry) ? weight_files(snapshot, options_.format) : Names{entry};
      for (const std::string& name : names) {
        if (!has(listed, name)) fail("{} has no {}, though its {} lists it", repo_, name, entry);
      }
      download(hub, cache_, commit, names, "the weights of " + repo_);
    }
    // Last, so that an interrupted update leaves the revision on a snapshot that works.
    cache_.record_commit(revision_, commit);
    return snapshot;
  }

  const std::string& repo_;
  const HubOptions& options_;
  std::string revision_;
  bool weights_;
  RepoCache cache_;
  std::optional<std::string> cached_commit_;
};

}  // namespace

fs::path locate_model(const std::string& model, const HubOptions& options) {
  std::error_code ignored;
  if (fs::is_directory(model, ignored)) return model;
  if (model.ends_with(".gguf")) fail("{} is GGUF, which is not supported: use the safetensors release", model);
  if (is_file(model)) fail("{} is a file: give the model's folder", model);
  if (!is_repo_id(model)) fail("'{}' is neither a folder nor a Hub id such as Qwen/Qwen3-0.6B", model);
  try {
    return HubModel(model, options).locate();
  } catch (const fs::filesystem_error& error) {
    fail("cannot use the cache at {}: {}; --download-dir can name another", error.path1().string(),
         error.code().message());
  }
}

}  // namespace quire
