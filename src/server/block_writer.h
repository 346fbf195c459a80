#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "frontend/generation.h"
#include "server/api_reply.h"
#include "server/api_request.h"
#include "server/http.h"
#include "server/json_text.h"

namespace quire {

// Writes one choice as a list of blocks, of which only the last is open: the shape of /v1/responses and /v1/messages.
// A whole reply goes through the same steps as a stream, with the events left out, so the two cannot differ.
class BlockWriter : public Listener {
 public:
  void on_start(const std::vector<PromptInfo>& prompts) final;
  void on_delta(const Delta& delta, const Usage& usage, bool last) final;
  void on_failure(const Failure& failure) final;

 protected:
  struct Block {
    enum class Kind : uint8_t { reasoning, text, call };

    Kind kind = Kind::text;
    std::string call_id;
    std::string name;
    std::string text;      // of a call, its arguments
    std::string logprobs;  // a JSON list without its brackets
    bool cut = false;      // the output was cut short in it
  };

  BlockWriter(std::shared_ptr<HttpReply> http, ReplyOptions options)
      : http_(std::move(http)), options_(std::move(options)) {}

  // A stream's events, in this order. `index` is in `blocks()`.
  virtual void write_start(const Usage& usage) = 0;
  virtual void write_open(size_t index) = 0;
  virtual void write_piece(size_t index, std::string_view text, std::string_view logprobs) = 0;
  virtual void write_close(size_t index) = 0;
  virtual void write_end(const Delta& last, const Usage& usage) = 0;
  virtual void write_failure(const Failure& failure) = 0;  // at any point

  // The bodies of a reply that is not a stream.
  virtual std::string whole(const Delta& last, const Usage& usage) const = 0;
  virtual std::string refusal(const Failure& failure) const = 0;

  // `members` follow the event's type, so they start with a comma.
  template <class... Args>
  void event(std::string_view type, fmt::format_string<Args...> members, Args&&... args) {
    append_format(events_, "event: {0}\ndata: {{\"type\":\"{0}\"", type);
    append_format(events_, members, std::forward<Args>(args)...);
    events_ += "}\n\n";
  }

  const std::vector<Block>& blocks() const { return blocks_; }
  const ReplyOptions& options() const { return options_; }

 private:
  void add(const ParsedDelta& piece);
  void add_scores(const TokenScores& scores);
  void finish(const Delta& last, const Usage& usage);
  bool is_in(Block::Kind kind) const { return !blocks_.empty() && blocks_.back().kind == kind; }
  void open(Block block);
  void append(std::string_view text);

  std::shared_ptr<HttpReply> http_;
  ReplyOptions options_;
  std::vector<Block> blocks_;
  std::string space_;     // white space that would open a text block: held, since between calls it makes none
  std::string logprobs_;  // of the tokens since the last text
  std::string events_;    // not yet sent
  size_t bytes_ = 0;      // in `blocks_`
  bool streaming_ = false;
  bool started_ = false;
};

}  // namespace quire
