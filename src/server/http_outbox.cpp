#include "server/http_outbox.h"

#include <algorithm>

#include "base/log.h"
#include "server/http_parser.h"

namespace quire::http {
namespace {

constexpr std::string_view kJson = "application/json";
constexpr std::string_view kEvents = "text/event-stream; charset=utf-8";

}  // namespace

bool Lease::resize(size_t bytes) {
  const size_t wanted = bytes - std::min(bytes, kFreeBytes);
  if (wanted < held_) {
    budget_->used -= held_ - wanted;
  } else if (wanted > held_ && budget_->used.fetch_add(wanted - held_) + wanted - held_ > budget_->limit) {
    budget_->used -= wanted - held_;
    return false;
  }
  held_ = wanted;
  return true;
}

Outbox::Outbox(std::shared_ptr<Reader> reader, size_t max_unread, Lease unread, Lease body)
    : max_unread_(max_unread), body_(std::move(body)), reader_(std::move(reader)), unread_(std::move(unread)) {}

void Outbox::send(int status, std::string_view json) { send_as(status, kJson, json); }

void Outbox::send_as(int status, std::string_view type, std::string_view body) {
  put(body, {.status = status, .type = type, .ended = true});
}

void Outbox::stream(std::string_view events) { put(events, {.status = 200, .type = kEvents, .streamed = true}); }

void Outbox::end_stream(std::string_view events) {
  put(events, {.status = 200, .type = kEvents, .streamed = true, .ended = true});
}

void Outbox::on_disconnect(std::function<void()> handler) {
  std::unique_lock lock(mutex_);
  if (progress_.ended) return;
  if (reader_) {
    on_disconnect_ = std::move(handler);
  } else {
    lock.unlock();
    handler();
  }
}

bool Outbox::is_open() {
  const std::scoped_lock lock(mutex_);
  return reader_ != nullptr;
}

Outbox::Progress Outbox::take(std::string& bytes) {
  bytes.clear();
  const std::scoped_lock lock(mutex_);
  bytes.swap(queued_);
  taken_ = bytes.size();
  unread_.resize(taken_);
  awake_ = false;
  return progress_;
}

void Outbox::detach() {
  std::unique_lock lock(mutex_);
  reader_.reset();
  std::string().swap(queued_);
  unread_.resize(0);
  const auto handler = std::exchange(on_disconnect_, nullptr);
  const bool ended = progress_.ended;
  lock.unlock();
  if (handler && !ended) handler();
}

// It calls the reader under the lock, so that nothing reaches a loop after its last connection has closed.
void Outbox::put(std::string_view bytes, Progress progress) {
  const std::scoped_lock lock(mutex_);
  if (!reader_ || progress_.ended) return;
  if (queued_.size() <= max_unread_ && unread_.resize(taken_ + queued_.size() + bytes.size())) {
    queued_ += bytes;
    progress_ = progress;
  } else if (progress_.status == 0 && !progress.streamed) {
    queued_ = Refusal{503, "The server holds too many replies that their clients have not read. Try again."}.json();
    progress_ = {.status = 503, .type = kJson, .ended = true};
  } else {
    log::warning("Dropped a client that had left {} of its stream unread",
                 log::bytes(static_cast<double>(taken_ + queued_.size())));
    return std::exchange(reader_, nullptr)->close_soon();
  }
  if (!std::exchange(awake_, true)) reader_->flush_soon();
}

}  // namespace quire::http
