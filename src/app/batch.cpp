#include "app/batch.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <filesystem>
#include <memory>
#include <mutex>
#include <random>
#include <utility>

#include "app/flag_values.h"
#include "app/json_values.h"
#include "app/progress.h"
#include "app/text_file.h"
#include "base/error.h"
#include "base/log.h"
#include "checkpoint/files.h"
#include "server/api.h"
#include "server/json_text.h"

namespace quire {
namespace {

using namespace std::chrono_literals;

constexpr size_t kLeastInflight = 1024;
constexpr size_t kHeldPerInflight = 16;  // replies that may wait in memory behind a slow one
constexpr size_t kMostLoggedFailures = 10;

// What the replies, which come on any thread, share with the loop that waits for them.
struct Board {
  std::mutex mutex;
  std::condition_variable changed;
  size_t answered = 0;
};

struct Answer final : HttpReply {
  Answer(std::shared_ptr<Board> shared, size_t number) : board(std::move(shared)), line(number) {}

  void send(int code, std::string_view json) override {
    const std::lock_guard lock(board->mutex);
    status = code;
    body = json;
    ++board->answered;
    board->changed.notify_one();
  }
  void stream(std::string_view) override {}
  void end_stream(std::string_view) override { refuse("a batch cannot stream"); }
  void on_disconnect(std::function<void()>) override {}

  void refuse(std::string_view cause) {
    send(400, error_json(400, "BadRequestError", fmt::format("line {}: {}", line, cause)));
  }

  std::shared_ptr<Board> board;
  size_t line;
  std::string custom_id = "null";  // JSON
  int status = 0;                  // 0 until it has come; under the board's mutex, as is `body`
  std::string body;
};

HttpRequest read_request(std::string_view line, Answer& answer) {
  auto members = json_members(line);
  const auto member = [&](const char* key) -> std::string& {
    if (!members.contains(key)) fail("{} is missing", key);
    return members[key];
  };
  const auto text = [&](const char* key) {
    if (!member(key).starts_with('"')) fail("{} must be a string", key);
    return json_text(member(key));
  };
  answer.custom_id = member("custom_id");
  text("custom_id");
  if (lower_case(text("method")) != "post") fail("method must be POST");
  HttpRequest request;
  request.method = "POST";
  request.path = text("url");
  request.content_type = "application/json";
  request.body = std::move(member("body"));
  if (!request.body.starts_with('{')) fail("body must be an object");
  if (json_members(request.body)["stream"] == "true") fail("a batch cannot stream");
  return request;
}

class BatchRun {
 public:
  BatchRun(const Api& api, const checkpoint::File& output, size_t inflight)
      : api_(api), output_(output), inflight_(inflight) {}

  void run(const std::vector<Line>& lines) {
    Progress progress(lines.size());
    size_t started = 0;
    size_t answered = 0;
    while (started < lines.size() || !held_.empty()) {
      progress.show(answered);
      const auto has_room = [&] {
        return started < lines.size() && started - answered < inflight_ && held_.size() < inflight_ * kHeldPerInflight;
      };
      if (has_room()) start(lines[started++]);

      std::vector<std::shared_ptr<Answer>> ready;
      {
        std::unique_lock lock(board_->mutex);
        if (!has_room()) board_->changed.wait_for(lock, 100ms, [&] { return board_->answered > answered; });
        answered = board_->answered;
        for (; !held_.empty() && held_.front()->status != 0; held_.pop_front()) ready.push_back(held_.front());
      }
      for (const auto& answer : ready) write(*answer);
    }
    seconds_ = progress.seconds();
  }

  size_t failures() const { return failures_; }
  double seconds() const { return seconds_; }

 private:
  void start(const Line& line) {
    const std::shared_ptr<Answer>& answer = held_.emplace_back(std::make_shared<Answer>(board_, line.number));
    try {
      api_.handle(read_request(line.text, *answer), answer);
    } catch (const Error& error) {
      answer->refuse(error.what());
    }
  }

  void write(const Answer& answer) {
    const bool failed = answer.status != 200;
    const std::string body = answer.body.empty() ? "null" : answer.body;
    if (failed && ++failures_ <= kMostLoggedFailures) log::warning("Line {} failed: {}", answer.line, body);
    // An error's body is an object, and gains the line's number.
    const std::string error =
        !failed ? "null" : with_member(body.starts_with('{') ? body : "{}", "line", std::to_string(answer.line));
    output_.write(fmt::format(
        R"({{"id":"quire-{0:016x}","custom_id":{1},"response":{{"status_code":{2},"request_id":"quire-batch-{0:016x}",)"
        R"("body":{3}}},"error":{4}}}{5})",
        random_(), answer.custom_id, answer.status, failed ? "null" : body, error, '\n'));
  }

  const Api& api_;
  const checkpoint::File& output_;
  size_t inflight_;
  std::shared_ptr<Board> board_ = std::make_shared<Board>();
  std::deque<std::shared_ptr<Answer>> held_;  // started and not yet written, in the input's order
  std::mt19937_64 random_{std::random_device{}()};
  size_t failures_ = 0;
  double seconds_ = 0;
};

}  // namespace

void run_batch(const BatchOptions& options) {
  namespace fs = std::filesystem;
  const std::string text = read_text_file(options.input);
  const std::vector<Line> lines = filled_lines(text);
  if (lines.empty()) log::warning("{} holds no requests", options.input);
  if (!lines.empty() && lines.front().text.starts_with('[') && lines.back().text.ends_with(']')) {
    fail("{0} is one JSON list, but must have a request on each line, as `jq -c '.[]' {0}` writes", options.input);
  }
  std::error_code absent;
  if (fs::is_regular_file(options.output, absent) && fs::equivalent(options.input, options.output, absent)) {
    fail("{} is both the input and the output", options.output);
  }
  // Opened before the model loads and emptied after, so that a failure of either costs no time and no earlier results.
  const checkpoint::File output(options.output, O_WRONLY | O_CREAT);

  // The number in flight is the only bound, so that no line is turned away for the others' sake.
  const ServeOptions serve = without_queue_limits(options.serve);
  with_frontend(serve, [&](Frontend& frontend) {
    if (output.size() > 0 && ::ftruncate(output.descriptor(), 0) != 0) output.fail_to("empty");
    const size_t rows = frontend.engine().capacity().rows;
    const Api api(serve.server, frontend);
    BatchRun batch(api, output, options.max_inflight ? *options.max_inflight : std::max(2 * rows, kLeastInflight));
    batch.run(lines);
    if (!frontend.engine().healthy())
      fail("the engine died; {} has an error for each line that was left", options.output);
    log::write(batch.failures() > 0 ? log::Level::warning : log::Level::info,
               fmt::format("Answered {} requests in {:.1f} s, of which {} failed; the replies are in {}", lines.size(),
                           batch.seconds(), batch.failures(), options.output));
  });
}

}  // namespace quire
