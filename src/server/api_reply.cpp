#include "server/api_reply.h"

#include <fmt/format.h>

#include <algorithm>
#include <ctime>
#include <utility>
#include <vector>

#include "base/log.h"
#include "base/version.h"
#include "server/json_text.h"

namespace quire {
namespace {

constexpr size_t kMaxWholeBytes = size_t{256} << 20;  // of a reply that is not streamed, and so is held in memory

// Through a buffer on the stack, which is faster than growing `out` for each part.
template <class... Args>
void append(std::string& out, fmt::format_string<Args...> format, Args&&... args) {
  fmt::memory_buffer buffer;
  fmt::format_to(fmt::appender(buffer), format, std::forward<Args>(args)...);
  out.append(buffer.data(), buffer.size());
}

// One choice as a reply shows it: a step of it in a stream, or all of it. Lists are JSON without their brackets.
struct ChoiceText {
  std::string text;
  std::string token_ids;
  std::string entries;  // a chat's `content` entries, or a completion's `top_logprobs` maps
  std::string tokens;   // this and the next two are for completions only
  std::string token_logprobs;
  std::string text_offsets;
  FinishReason finish = FinishReason::none;
  StopReason stop_reason;

  size_t size() const {
    return text.size() + token_ids.size() + entries.size() + tokens.size() + token_logprobs.size() +
           text_offsets.size();
  }
};

class ReplyWriter final : public Listener {
 public:
  ReplyWriter(std::shared_ptr<HttpReply> http, const ReplyOptions& options, std::string_view request_id,
              std::string_view model, bool report_cached)
      : http_(std::move(http)), options_(options), chat_(options.route == Route::chat), report_cached_(report_cached) {
    const char* object = !chat_ ? "text_completion" : options.stream ? "chat.completion.chunk" : "chat.completion";
    append(opening_, R"({}{{"id":{},"object":"{}","created":{},"model":{},"choices":[)", options.stream ? "data: " : "",
           json_string(fmt::format("{}-{}", chat_ ? "chatcmpl" : "cmpl", request_id)), object, std::time(nullptr),
           json_string(model));
  }

  void on_start(const std::vector<PromptInfo>& prompts) override {
    for (const PromptInfo& prompt : prompts) {
      std::string ids;
      if (options_.return_token_ids) append_items(ids, prompt.tokens);
      prompt_ids_.push_back(options_.return_token_ids ? fmt::format("[{}]", ids) : "null");
    }
    const size_t choices = prompts.size() * options_.n;
    if (options_.stream) {
      opened_.resize(choices);
      http_->stream({});
    } else {
      whole_.resize(choices);
    }
  }

  void on_delta(const Delta& delta, const Usage& usage, bool last) override {
    if (options_.stream) return stream(delta, usage, last);
    ChoiceText& choice = whole_[delta.choice];
    whole_bytes_ -= choice.size();
    gather(choice, delta);
    whole_bytes_ += choice.size();
    if (whole_bytes_ > kMaxWholeBytes) {
      throw RequestError(fmt::format("The reply is larger than {}: stream it.", log::bytes(kMaxWholeBytes)), "stream");
    }
    if (last) send_whole(usage);
  }

  void on_failure(const Failure& failure) override {
    const auto [status, type] = failure.kind == Failure::Kind::bad_request ? std::pair(400, "BadRequestError")
                                : failure.kind == Failure::Kind::internal  ? std::pair(500, "InternalServerError")
                                                                           : std::pair(503, "Service Unavailable");
    const std::string error = error_json(status, type, failure.message, failure.param);
    if (opened_.empty()) return http_->send(status, error);
    http_->end_stream(fmt::format("data: {}\n\n{}", error, kDone));
  }

 private:
  static constexpr std::string_view kDone = "data: [DONE]\n\n";

  void stream(const Delta& delta, const Usage& usage, bool last) {
    out_.clear();
    const bool first = !opened_[delta.choice];
    opened_[delta.choice] = true;
    const std::string_view prompt_ids = first ? std::string_view(prompt_ids_[delta.choice / options_.n]) : "null";
    // The role waits for the first token, so that no client takes it for one.
    if (chat_ && first) {
      Usage before = usage;
      before.completion_tokens -= std::ssize(delta.tokens);
      out_ += opening_;
      append(out_,
             R"({{"index":{},"delta":{{"role":"assistant","content":""}},"logprobs":null,"finish_reason":null}}])",
             delta.choice);
      append(out_, R"(,"prompt_token_ids":{})", prompt_ids);
      end_chunk(before);
    }

    ChoiceText choice;
    gather(choice, delta);
    out_ += opening_;
    write_choice(delta.choice, choice, prompt_ids);
    out_ += ']';
    end_chunk(usage);
    if (!last) return http_->stream(out_);

    if (options_.include_usage) {
      out_ += opening_;
      out_ += ']';
      write_usage(usage);
      write_fingerprint();
      out_ += "}\n\n";
    }
    out_ += kDone;
    http_->end_stream(out_);
  }

  void end_chunk(const Usage& usage) {
    if (options_.continuous_usage) {
      write_usage(usage);
    } else if (!chat_) {
      out_ += R"(,"usage":null)";
    }
    out_ += "}\n\n";
  }

  void send_whole(const Usage& usage) {
    out_ = opening_;
    for (int index = 0; index < std::ssize(whole_); ++index) {
      if (index > 0) out_ += ',';
      write_choice(index, whole_[index], prompt_ids_[index / options_.n]);
    }
    out_ += R"(],"service_tier":null)";
    write_fingerprint();
    write_usage(usage);
    if (chat_) append(out_, R"(,"prompt_logprobs":null,"prompt_token_ids":{})", prompt_ids_.front());
    out_ += R"(,"kv_transfer_params":null})";
    http_->send(200, out_);
  }

  void write_fingerprint() { append(out_, R"(,"system_fingerprint":"quire-{}")", version()); }

  void write_usage(const Usage& usage) {
    append(out_, R"(,"usage":{{"prompt_tokens":{},"total_tokens":{},"completion_tokens":{})", usage.prompt_tokens,
           usage.prompt_tokens + usage.completion_tokens, usage.completion_tokens);
    if (report_cached_) {
      append(out_, R"(,"prompt_tokens_details":{{"cached_tokens":{}}})", usage.cached_tokens);
    } else if (!options_.stream) {
      out_ += R"(,"prompt_tokens_details":null)";
    }
    out_ += '}';
  }

  void write_choice(int index, const ChoiceText& choice, std::string_view prompt_ids) {
    append(out_, R"({{"index":{},)", index);
    out_ += !chat_            ? R"("text":)"
            : options_.stream ? R"("delta":{"content":)"
                              : R"("message":{"role":"assistant","refusal":null,"reasoning":null,"content":)";
    append_json_string(out_, choice.text);
    if (chat_) out_ += '}';

    out_ += R"(,"logprobs":)";
    if (!options_.logprobs) {
      out_ += "null";
    } else if (chat_) {
      append(out_, R"({{"content":[{}]}})", choice.entries);
    } else {
      append(out_, R"({{"text_offset":[{}],"token_logprobs":[{}],"tokens":[{}],"top_logprobs":[{}]}})",
             choice.text_offsets, choice.token_logprobs, choice.tokens, choice.entries);
    }

    out_ += R"(,"finish_reason":)";
    out_ += choice.finish == FinishReason::none   ? "null"
            : choice.finish == FinishReason::stop ? R"("stop")"
                                                  : R"("length")";
    out_ += R"(,"stop_reason":)";
    if (const auto* text = std::get_if<std::string>(&choice.stop_reason)) {
      append_json_string(out_, *text);
    } else if (const auto* token = std::get_if<Token>(&choice.stop_reason)) {
      append_number(out_, *token);
    } else {
      out_ += "null";
    }

    out_ += R"(,"token_ids":)";
    out_ += options_.return_token_ids ? fmt::format("[{}]", choice.token_ids) : "null";
    if (!chat_) {
      out_ += options_.stream ? R"(,"prompt_token_ids":)" : R"(,"prompt_logprobs":null,"prompt_token_ids":)";
      out_ += prompt_ids;
    }
    out_ += '}';
  }

  void gather(ChoiceText& choice, const Delta& delta) const {
    choice.text += delta.text;
    if (options_.return_token_ids) append_items(choice.token_ids, delta.tokens);
    for (const TokenScores& scores : delta.scores) {
      chat_ ? gather_chat_scores(choice, scores) : gather_completion_scores(choice, scores);
    }
    choice.finish = delta.finish;
    choice.stop_reason = delta.stop_reason;
  }

  // The map holds the chosen token and the likeliest. Parts of characters can share a name: the first keeps it.
  void gather_completion_scores(ChoiceText& choice, const TokenScores& scores) const {
    std::vector<std::string> names{token_name(scores.chosen)};
    next_item(choice.tokens) += names.front();
    append(next_item(choice.token_logprobs), "{}", scores.chosen.logprob);
    append_number(next_item(choice.text_offsets), scores.text_offset);
    append(next_item(choice.entries), "{{{}:{}", names.front(), scores.chosen.logprob);
    for (const ScoredToken& each : scores.top) {
      std::string name = token_name(each);
      if (std::ranges::find(names, name) != names.end()) continue;
      append(choice.entries, ",{}:{}", name, each.logprob);
      names.push_back(std::move(name));
    }
    choice.entries += '}';
  }

  // As in vLLM, the chosen token is the first of the `top_logprobs` and counts as one of them.
  void gather_chat_scores(ChoiceText& choice, const TokenScores& scores) const {
    std::string& out = next_item(choice.entries);
    open_chat_entry(out, scores.chosen);
    out += R"(,"top_logprobs":[)";
    int listed = 0;
    const auto list = [&](const ScoredToken& token) {
      if (listed == *options_.logprobs) return;
      if (listed++ > 0) out += ',';
      open_chat_entry(out, token);
      out += '}';
    };
    list(scores.chosen);
    for (const ScoredToken& each : scores.top) {
      if (each.token != scores.chosen.token) list(each);
    }
    out += "]}";
  }

  void open_chat_entry(std::string& out, const ScoredToken& token) const {
    append(out, R"({{"token":{},"logprob":{},"bytes":[)", token_name(token), token.logprob);
    for (size_t i = 0; i < token.bytes.size(); ++i) {
      if (i > 0) out += ',';
      append_number(out, static_cast<uint8_t>(token.bytes[i]));
    }
    out += ']';
  }

  std::string token_name(const ScoredToken& token) const {
    return options_.tokens_as_token_ids ? fmt::format(R"("token_id:{}")", token.token) : json_string(token.bytes);
  }

  std::shared_ptr<HttpReply> http_;
  ReplyOptions options_;
  bool chat_;
  bool report_cached_;
  std::string opening_;                  // of the reply or of each chunk, up to its first choice
  std::vector<std::string> prompt_ids_;  // as JSON, for each prompt
  std::vector<bool> opened_;             // once a stream has begun: whether each choice has had a chunk
  std::vector<ChoiceText> whole_;        // if not streamed
  size_t whole_bytes_ = 0;
  std::string out_;
};

}  // namespace

std::shared_ptr<Listener> make_reply_writer(std::shared_ptr<HttpReply> http, const ReplyOptions& options,
                                            std::string_view request_id, std::string_view model, bool report_cached) {
  return std::make_shared<ReplyWriter>(std::move(http), options, request_id, model, report_cached);
}

}  // namespace quire
