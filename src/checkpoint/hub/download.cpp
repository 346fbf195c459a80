#include "checkpoint/hub/download.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <thread>
#include <utility>

#include "base/log.h"
#include "checkpoint/files.h"
#include "checkpoint/hub/progress.h"

namespace quire::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr size_t kConnections = 4;
constexpr size_t kBufferBytes = 1 << 18;

// Runs `task` for each index on a few threads. The first failure is rethrown, and raises the flag that tasks are given.
void in_parallel(size_t count, FunctionRef<void(size_t, const std::atomic<bool>&)> task) {
  std::atomic<size_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr error;
  const auto work = [&] {
    try {
      for (size_t index = next++; index < count && !failed; index = next++) task(index, failed);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  };
  std::vector<std::jthread> threads(std::min(count, kConnections));
  for (std::jthread& thread : threads) thread = std::jthread(work);
  threads.clear();
  if (error) std::rethrow_exception(error);
}

// Checks content against an ETag. One that is neither of the Hub's two hashes, as from some mirrors, matches anything.
class Checksum {
 public:
  explicit Checksum(const RemoteFile& file) {
    const bool git = file.etag.size() == 40;
    if ((!git && file.etag.size() != 64) || file.etag.find_first_not_of("0123456789abcdef") != std::string::npos)
      return;
    expected_ = file.etag;
    QUIRE_CHECK(EVP_DigestInit(context_.get(), git ? EVP_sha1() : EVP_sha256()) == 1);
    if (git) add(fmt::format("blob {}{}", file.size, '\0'));
  }

  void add(std::string_view data) {
    if (!expected_.empty()) EVP_DigestUpdate(context_.get(), data.data(), data.size());
  }

  bool matches() {
    if (expected_.empty()) return true;
    std::array<uint8_t, EVP_MAX_MD_SIZE> digest{};
    unsigned size = 0;
    EVP_DigestFinal(context_.get(), digest.data(), &size);
    return fmt::format("{:02x}", fmt::join(std::span(digest).first(size), "")) == expected_;
  }

 private:
  std::string expected_;
  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

// One blob on its way into `path`, which a later run can pick up. It is written from front to back and never
// truncated, so where a file system ignores locks, two writers only store the same bytes in the same places.
class Transfer {
 public:
  Transfer(const RemoteFile& remote, const fs::path& path, Progress& progress)
      : remote_(remote), file_(path, O_RDWR | O_CREAT), progress_(progress), checksum_(remote) {
    while (const size_t count = file_.read(buffer_)) {
      checksum_.add({buffer_.data(), count});
      offset_ += static_cast<int64_t>(count);
    }
    progress_.skipped(offset_);
  }

  // Whether the content is right.
  bool run(const HubClient& hub, const std::atomic<bool>& cancelled) {
    if (offset_ < remote_.size) with_retries([&] { receive(hub, cancelled); }, &offset_);
    if (offset_ != remote_.size || !checksum_.matches()) {
      progress_.skipped(-offset_);
      return false;
    }
    if (::fdatasync(file_.descriptor()) != 0 && errno != EINVAL) file_.fail_to("write");
    return true;
  }

 private:
  void receive(const HubClient& hub, const std::atomic<bool>& cancelled) {
    HttpResponse response = hub.open(remote_, offset_);
    if (response.status() != 206) {
      if (::lseek(file_.descriptor(), 0, SEEK_SET) != 0) file_.fail_to("rewind");
      progress_.skipped(-std::exchange(offset_, 0));
      checksum_ = Checksum(remote_);
    }
    while (offset_ < remote_.size) {
      if (cancelled) fail("the download of {} was cancelled", remote_.name);
      const size_t count = response.read(buffer_);
      if (count == 0) throw Interrupted(fmt::format("{} ended at byte {} of {}", remote_.name, offset_, remote_.size));
      file_.write({buffer_.data(), count});
      checksum_.add({buffer_.data(), count});
      offset_ += static_cast<int64_t>(count);
      progress_.received(static_cast<int64_t>(count));
    }
  }

  const RemoteFile& remote_;
  const File file_;
  Progress& progress_;
  Checksum checksum_;
  int64_t offset_ = 0;
  std::vector<char> buffer_ = std::vector<char>(kBufferBytes);
};

int64_t size_on_disk(const fs::path& path) { return is_file(path) ? static_cast<int64_t>(fs::file_size(path)) : -1; }

fs::path partial_path(const fs::path& blob) { return blob.string() + ".incomplete"; }

void fetch_blob(const HubClient& hub, const RepoCache& cache, const RemoteFile& remote, Progress& progress,
                const std::atomic<bool>& cancelled) {
  // NFS locks only a writable descriptor, but in a shared cache another user's lock file can only be read.
  const fs::path lock_path = cache.lock(remote.etag);
  fs::create_directories(lock_path.parent_path());
  const bool foreign = is_file(lock_path) && ::access(lock_path.c_str(), W_OK) != 0;
  const File lock(lock_path, foreign ? O_RDONLY : O_RDWR | O_CREAT);
  for (bool told = false; ::flock(lock.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; told = true) {
    if (cancelled) return;
    if (!told) log::info("Waiting for another process that is downloading {}", remote.name);
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }

  const fs::path blob = cache.blob(remote.etag);
  if (size_on_disk(blob) == remote.size) return progress.skipped(remote.size);
  const fs::path partial = partial_path(blob);
  // The second round starts afresh, in case the fault lay in what an earlier run had left.
  for (int round = 0; round < 2; ++round) {
    if (Transfer(remote, partial, progress).run(hub, cancelled)) return fs::rename(partial, blob);
    fs::remove(partial);
  }
  fail("{} arrived damaged twice: it does not have the size and checksum ({}) that the Hub gives", remote.name,
       remote.etag);
}

void check_room(const fs::path& folder, int64_t needed) {
  std::error_code error;
  const fs::space_info space = fs::space(folder, error);
  // Some network file systems report no capacity at all.
  if (!error && space.capacity > 0 && std::cmp_less(space.available, needed)) {
    fail("the download needs {}, but {} has {} free: make room, or pass --download-dir",
         log::bytes(static_cast<double>(needed)), folder.string(), log::bytes(static_cast<double>(space.available)));
  }
}

}  // namespace

void download(const HubClient& hub, const RepoCache& cache, const std::string& commit,
              std::span<const std::string> names, std::string_view subject) {
  std::vector<RemoteFile> files;
  for (const std::string& name : names) {
    if (!is_file(cache.snapshot(commit) / name)) files.push_back({.name = name});
  }
  in_parallel(files.size(), [&](size_t index, const auto&) {
    with_retries([&] { files[index] = hub.describe(commit, files[index].name); });
  });

  // Another commit, or another name, may have the same content.
  std::vector<RemoteFile> missing;
  int64_t total = 0;
  int64_t stored = 0;
  for (const RemoteFile& file : files) {
    const fs::path blob = cache.blob(file.etag);
    if (size_on_disk(blob) == file.size || std::ranges::count(missing, file.etag, &RemoteFile::etag) > 0) continue;
    missing.push_back(file);
    if (__builtin_add_overflow(total, file.size, &total)) fail("the Hub gives {} an impossible size", file.name);
    stored += std::max<int64_t>(size_on_disk(partial_path(blob)), 0);
  }
  if (!missing.empty()) {
    const fs::path blobs = cache.blob("").parent_path();
    fs::create_directories(blobs);
    check_room(blobs, total - stored);
    Progress progress(subject, total);
    in_parallel(missing.size(), [&](size_t index, const std::atomic<bool>& cancelled) {
      fetch_blob(hub, cache, missing[index], progress, cancelled);
    });
  }
  for (const RemoteFile& file : files) cache.link(commit, file.name, file.etag);
}

}  // namespace quire::checkpoint
