#include "checkpoint/hub/cache.h"

#include <fcntl.h>
#include <pwd.h>
#include <unistd.h>

#include <random>

#include "base/error.h"
#include "base/function_ref.h"
#include "base/log.h"
#include "base/on_exit.h"
#include "checkpoint/files.h"
#include "checkpoint/hub/environment.h"
#include "checkpoint/json.h"

namespace quire::checkpoint {
namespace {

namespace fs = std::filesystem;

fs::path default_root() {
  const std::string named = variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"});
  return named.empty() ? hf_home() / "hub" : expand_home(named);
}

// Makes an entry under a name of its own and then moves it into place, so that no reader sees half of it.
// That name is in `repo`, because readers take whatever they find in a snapshot or in refs for part of the model.
void publish(const fs::path& repo, const fs::path& path, FunctionRef<void(const fs::path&)> make) {
  fs::create_directories(path.parent_path());
  const fs::path temporary = repo / fmt::format("{:08x}.incomplete", std::random_device()());
  // Even a rename that succeeds leaves it, if another process has put a hard link to the same file at `path`.
  const auto discard = [&] {
    std::error_code ignored;
    fs::remove(temporary, ignored);
  };
  const OnExit<decltype(discard)> guard{discard};
  make(temporary);
  std::error_code error;
  fs::rename(temporary, path, error);
  if (error) throw fs::filesystem_error("cannot place", path, error);
}

void try_to_write(const fs::path& repo, const fs::path& path, std::string_view text) {
  try {
    publish(repo, path, [&](const fs::path& temporary) { File(temporary, O_WRONLY | O_CREAT | O_EXCL).write(text); });
  } catch (const std::runtime_error& error) {
    log::debug("The cache was not updated: {}", error.what());
  }
}

}  // namespace

fs::path expand_home(const std::string& path) {
  if (path != "~" && !path.starts_with("~/")) return path;
  std::string home = variable({"HOME"});
  if (home.empty()) {
    if (const passwd* user = ::getpwuid(::getuid())) home = user->pw_dir;
  }
  return home.empty() ? path : home + path.substr(1);
}

fs::path hf_home() {
  if (const std::string home = variable({"HF_HOME"}); !home.empty()) return expand_home(home);
  const std::string caches = variable({"XDG_CACHE_HOME"});
  return expand_home(caches.empty() ? "~/.cache" : caches) / "huggingface";
}

bool is_commit(std::string_view text) {
  return text.size() == 40 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

RepoCache::RepoCache(const std::string& folder, const std::string& repo)
    : root_(fs::absolute(folder.empty() ? default_root() : expand_home(folder))) {
  std::string name = "models--" + repo;
  if (const size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
  repo_ = root_ / name;
}

fs::path RepoCache::lock(const std::string& etag) const {
  return root_ / ".locks" / repo_.filename() / (etag + ".lock");
}

std::optional<std::string> RepoCache::commit_of(const std::string& revision) const {
  if (is_commit(revision)) return revision;
  const fs::path ref = repo_ / "refs" / revision;
  std::string commit = is_file(ref) ? trimmed(read_file(ref)) : "";
  if (!is_commit(commit)) return {};
  return commit;
}

std::optional<std::vector<std::string>> RepoCache::listing(const std::string& commit) const {
  try {
    const Json tree = Json::read(repo_ / "trees" / (commit + ".json"));
    tree["format_version"].integer(1, 1);
    std::vector<std::string> names;
    for (const auto& file : tree["files"].members()) names.push_back(file.first);
    return names;
  } catch (const Error&) {
    return {};  // absent, another user's, or of a later format
  }
}

bool RepoCache::is_marked_absent(const std::string& commit, const std::string& name) const {
  return is_file(repo_ / ".no_exist" / commit / name);
}

void RepoCache::link(const std::string& commit, const std::string& name, const std::string& etag) const {
  const fs::path path = snapshot(commit) / name;
  publish(repo_, path, [&](const fs::path& temporary) {
    std::error_code error;
    if (!variable_is_true({"HF_HUB_DISABLE_SYMLINKS"})) {
      fs::create_symlink(blob(etag).lexically_relative(path.parent_path()), temporary, error);
      if (!error) return;
    }
    fs::create_hard_link(blob(etag), temporary, error);
    if (error) fs::copy_file(blob(etag), temporary);
  });
}

void RepoCache::record_commit(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) != commit) try_to_write(repo_, repo_ / "refs" / revision, commit);
}

void RepoCache::mark_absent(const std::string& commit, const std::string& name) const {
  if (!is_marked_absent(commit, name)) try_to_write(repo_, repo_ / ".no_exist" / commit / name, "");
}

}  // namespace quire::checkpoint
