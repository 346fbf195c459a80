#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "base/function_ref.h"
#include "checkpoint/hub/http.h"

namespace quire::checkpoint {

struct Listing {
  std::string commit;
  std::vector<std::string> files;
};

struct RemoteFile {
  std::string commit;
  std::string name;
  std::string etag;  // safe as a file name; the content's SHA-256, or its git SHA-1, in hexadecimal
  int64_t size = 0;
};

// One repository on the Hub. Each call is one try, and follows redirects. Safe on any thread.
class HubClient {
 public:
  HubClient(std::string repo, const std::string& token);

  Listing list(const std::string& revision) const;
  RemoteFile describe(const std::string& commit, const std::string& name) const;

  // The content from `offset` on with status 206, or all of it with 200.
  HttpResponse open(const RemoteFile& file, int64_t offset) const;

 private:
  Url url(const std::string& path) const;
  Url file_url(const std::string& commit, const std::string& name) const;
  HttpResponse send(HttpRequest request, const std::string& subject) const;
  [[noreturn]] void explain(const HttpResponse& response, const Url& url, const std::string& subject) const;

  std::string repo_;
  Url endpoint_;
  std::string authorization_;
  std::chrono::milliseconds metadata_timeout_;
  std::chrono::milliseconds download_timeout_;
};

// Repeats `attempt`, with growing pauses, while it throws Interrupted. The count of failures starts again whenever
// `*reached` has grown.
void with_retries(FunctionRef<void()> attempt, const int64_t* reached = nullptr);

}  // namespace quire::checkpoint
