#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace quire::checkpoint {

std::filesystem::path expand_home(const std::string& path);  // replaces a leading ~
std::filesystem::path hf_home();
bool is_commit(std::string_view text);

// One repository in the cache, laid out as huggingface_hub does it. Names given to it must be inner paths.
class RepoCache {
 public:
  // An empty `folder` is the one that the environment names.
  RepoCache(const std::string& folder, const std::string& repo);

  const std::filesystem::path& root() const { return root_; }
  std::filesystem::path snapshot(const std::string& commit) const { return repo_ / "snapshots" / commit; }
  std::filesystem::path blob(const std::string& etag) const { return repo_ / "blobs" / etag; }
  std::filesystem::path lock(const std::string& etag) const;

  // What `revision` was when it was last fetched.
  std::optional<std::string> commit_of(const std::string& revision) const;
  // Every file of the commit on the Hub, if huggingface_hub has kept that list.
  std::optional<std::vector<std::string>> listing(const std::string& commit) const;
  bool is_marked_absent(const std::string& commit, const std::string& name) const;

  void link(const std::string& commit, const std::string& name, const std::string& etag) const;

  // These two only help a later start, so a read-only cache does not make them fail.
  void record_commit(const std::string& revision, const std::string& commit) const;
  void mark_absent(const std::string& commit, const std::string& name) const;

 private:
  std::filesystem::path root_;
  std::filesystem::path repo_;
};

}  // namespace quire::checkpoint
