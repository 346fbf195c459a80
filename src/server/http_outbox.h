#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "server/http.h"

namespace quire::http {

// Bytes that all connections draw on.
struct Budget {
  explicit Budget(size_t limit) : limit(limit) {}

  const size_t limit;
  std::atomic<size_t> used{0};
};

// A share of a budget. The first bytes are free, so that ordinary requests go on while large ones have spent it.
class Lease {
 public:
  static constexpr size_t kFreeBytes = size_t{64} << 10;

  explicit Lease(std::shared_ptr<Budget> budget) : budget_(std::move(budget)) {}
  Lease(Lease&& other) noexcept : budget_(std::move(other.budget_)), held_(std::exchange(other.held_, 0)) {}
  ~Lease() { resize(0); }

  // False, and no change, if the budget has too little left.
  bool resize(size_t bytes);

 private:
  std::shared_ptr<Budget> budget_;
  size_t held_ = 0;
};

// One reply on its way from whichever thread makes it to the connection's.
class Outbox final : public HttpReply {
 public:
  struct Progress {
    int status = 0;
    std::string_view type;
    bool streamed = false;
    bool ended = false;
  };

  // Each hands the work to the connection's thread.
  class Reader {
   public:
    virtual ~Reader() = default;
    virtual void flush_soon() = 0;
    virtual void close_soon() = 0;
  };

  // `body` stands for the request, of which something is in memory for as long as anyone works on its reply.
  Outbox(std::shared_ptr<Reader> reader, size_t max_unread, Lease unread, Lease body);

  void send(int status, std::string_view json) override;
  void send_as(int status, std::string_view type, std::string_view body) override;
  void stream(std::string_view events) override;
  void end_stream(std::string_view events) override;
  void on_disconnect(std::function<void()> handler) override;

  bool is_open();

  // Moves what has gathered into `bytes`; what was taken before has left. The next `put` wakes the reader again.
  Progress take(std::string& bytes);

  void detach();

 private:
  void put(std::string_view bytes, Progress progress);

  const size_t max_unread_;
  const Lease body_;

  std::mutex mutex_;
  std::shared_ptr<Reader> reader_;  // null once nothing more can be sent
  std::string queued_;
  size_t taken_ = 0;  // bytes that may not have left yet
  Lease unread_;      // for both
  Progress progress_;
  bool awake_ = false;  // the reader is due to call `take`
  std::function<void()> on_disconnect_;
};

}  // namespace quire::http
