#include "server/block_writer.h"

#include "base/error.h"
#include "base/log.h"

namespace quire {
namespace {

constexpr size_t kMaxBytes = size_t{256} << 20;  // a stream's blocks are held too: its last event may repeat them

void open_logprob(std::string& out, const ScoredToken& token, bool as_id) {
  append_format(out, R"({{"token":{},"logprob":{},"bytes":[)",
                as_id ? fmt::format(R"("token_id:{}")", token.token) : json_string(token.bytes), token.logprob);
  for (size_t i = 0; i < token.bytes.size(); ++i) {
    if (i > 0) out += ',';
    append_number(out, static_cast<uint8_t>(token.bytes[i]));
  }
  out += ']';
}

}  // namespace

void BlockWriter::on_start(const std::vector<PromptInfo>&) {
  streaming_ = options_.stream;
  if (streaming_) http_->stream({});
}

void BlockWriter::on_delta(const Delta& delta, const Usage& usage, bool last) {
  // The first event waits for the first token, which brings the prefix cache's count.
  if (!std::exchange(started_, true) && streaming_) write_start(usage);
  if (options_.include_reasoning || !usage.reasoning_tokens) {  // or they would give the reasoning away
    for (const TokenScores& scores : delta.scores) add_scores(scores);
  }
  for (const ParsedDelta& piece : delta.pieces) add(piece);
  if (bytes_ + logprobs_.size() > kMaxBytes) {
    throw RequestError(fmt::format("The reply is larger than {}.", log::bytes(kMaxBytes)));
  }
  if (last) return finish(delta, usage);
  if (!events_.empty()) http_->stream(events_);
  events_.clear();
}

void BlockWriter::on_failure(const Failure& failure) {
  if (!streaming_) return http_->send(status_and_type(failure).first, refusal(failure));
  if (!started_) write_start({});
  if (!blocks_.empty()) blocks_.back().cut = true;
  write_failure(failure);
  http_->end_stream(events_);
}

void BlockWriter::add(const ParsedDelta& piece) {
  switch (piece.kind) {
    case ParsedDelta::Kind::reasoning:
      if (!is_in(Block::Kind::reasoning)) open({.kind = Block::Kind::reasoning});
      return append(piece.text);
    case ParsedDelta::Kind::content:
      if (is_in(Block::Kind::text)) return append(piece.text);
      space_ += piece.text;
      if (piece.text.find_first_not_of(" \t\r\n") == std::string::npos) return;
      open({.kind = Block::Kind::text});
      return append(std::exchange(space_, {}));
    case ParsedDelta::Kind::call:
      space_.clear();
      return open({.kind = Block::Kind::call, .call_id = piece.id, .name = piece.text});
    case ParsedDelta::Kind::arguments:
      if (!is_in(Block::Kind::call)) fail("The model wrote text inside a tool call");
      return append(piece.text);
  }
}

// As in a chat, the chosen token is the first of the `top_logprobs` and counts as one of them.
void BlockWriter::add_scores(const TokenScores& scores) {
  open_logprob(next_item(logprobs_), scores.chosen, options_.tokens_as_token_ids);
  logprobs_ += R"(,"top_logprobs":[)";
  int listed = 0;
  const auto list = [&](const ScoredToken& token) {
    if (listed == options_.logprobs) return;
    if (listed++ > 0) logprobs_ += ',';
    open_logprob(logprobs_, token, options_.tokens_as_token_ids);
    logprobs_ += '}';
  };
  list(scores.chosen);
  for (const ScoredToken& each : scores.top) {
    if (each.token != scores.chosen.token) list(each);
  }
  logprobs_ += "]}";
}

void BlockWriter::finish(const Delta& last, const Usage& usage) {
  if (blocks_.empty() || (!space_.empty() && !is_in(Block::Kind::call))) open({.kind = Block::Kind::text});
  if (is_in(Block::Kind::text) && !(space_.empty() && logprobs_.empty())) append(space_);
  blocks_.back().cut = last.finish != FinishReason::stop;
  if (!streaming_) return http_->send(200, whole(last, usage));
  write_close(blocks_.size() - 1);
  write_end(last, usage);
  http_->end_stream(events_);
}

void BlockWriter::open(Block block) {
  if (streaming_ && !blocks_.empty()) write_close(blocks_.size() - 1);
  blocks_.push_back(std::move(block));
  if (streaming_) write_open(blocks_.size() - 1);
}

void BlockWriter::append(std::string_view text) {
  Block& block = blocks_.back();
  const std::string logprobs = block.kind == Block::Kind::text ? std::exchange(logprobs_, {}) : std::string();
  block.text += text;
  if (!logprobs.empty()) next_item(block.logprobs) += logprobs;
  bytes_ += text.size() + logprobs.size();
  if (streaming_) write_piece(blocks_.size() - 1, text, logprobs);
}

}  // namespace quire
