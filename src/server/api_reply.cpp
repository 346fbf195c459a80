#include "server/api_reply.h"

#include <ctime>
#include <utility>
#include <vector>

#include "base/log.h"
#include "base/version.h"
#include "server/choice_text.h"
#include "server/json_text.h"
#include "text/utf8.h"

namespace quire {
namespace {

constexpr size_t kMaxWholeBytes = size_t{256} << 20;  // of a reply that is not streamed, and so is held in memory

class ReplyWriter final : public Listener {
 public:
  ReplyWriter(std::shared_ptr<HttpReply> http, ReplyOptions options, std::string_view request_id,
              std::string_view model)
      : http_(std::move(http)), options_(std::move(options)), chat_(options_.route == Route::chat) {
    const char* object = !chat_ ? "text_completion" : options_.stream ? "chat.completion.chunk" : "chat.completion";
    append_format(opening_, R"({}{{"id":{},"object":"{}","created":{},"model":{},"choices":[)",
                  options_.stream ? "data: " : "",
                  json_string(fmt::format("{}-{}", chat_ ? "chatcmpl" : "cmpl", request_id)), object,
                  std::time(nullptr), json_string(model));
  }

  void on_start(const std::vector<PromptInfo>& prompts) override {
    for (const PromptInfo& prompt : prompts) {
      prompts_.push_back({options_.return_token_ids ? prompt.tokens : std::vector<Token>(), prompt.text});
      echo_lengths_.push_back(static_cast<int64_t>(text::count_characters(prompt.text)));
    }
    opened_.resize(prompts.size() * options_.n);
    if (options_.stream) {
      http_->stream({});
    } else {
      whole_.resize(opened_.size(), ChoiceText(options_));
    }
  }

  void on_delta(const Delta& delta, const Usage& usage, bool last) override {
    if (options_.stream) return stream(delta, usage, last);
    ChoiceText& choice = whole_[delta.choice];
    whole_bytes_ -= choice.size();
    gather(choice, delta, usage);
    whole_bytes_ += choice.size();
    if (whole_bytes_ > kMaxWholeBytes) {
      throw RequestError(fmt::format("The reply is larger than {}: stream it.", log::bytes(kMaxWholeBytes)), "stream");
    }
    if (last) send_whole(usage);
  }

  void on_failure(const Failure& failure) override {
    const auto [status, type] = status_and_type(failure);
    const std::string error = error_json(status, type, failure.message, failure.param);
    if (!options_.stream || opened_.empty()) return http_->send(status, error);
    http_->end_stream(fmt::format("data: {}\n\n{}", error, kDone));
  }

 private:
  static constexpr std::string_view kDone = "data: [DONE]\n\n";

  void gather(ChoiceText& choice, const Delta& delta, const Usage& usage) {
    const int prompt = delta.choice / options_.n;
    if (!opened_[delta.choice]) choice.add_prompt(prompts_[prompt], delta);
    opened_[delta.choice] = true;
    choice.add(delta, echo_lengths_[prompt], options_.include_reasoning || !usage.reasoning_tokens);
  }

  bool parsed(const Usage& usage) const { return options_.has_tools || usage.reasoning_tokens; }

  void stream(const Delta& delta, const Usage& usage, bool last) {
    out_.clear();
    const bool first = !opened_[delta.choice];
    // The role waits for the first token, so that no client takes it for one.
    if (chat_ && first) {
      Usage before = usage;
      before.completion_tokens -= std::ssize(delta.tokens);
      before.reasoning_tokens = usage.reasoning_tokens ? std::optional(reasoning_tokens_) : std::nullopt;
      out_ += opening_;
      append_format(out_, R"({{"index":{},"delta":{{"role":{},"content":""}},"logprobs":null,"finish_reason":null}}])",
                    delta.choice, json_string(options_.role));
      write_prompt(0);
      end_chunk(before);
    }
    reasoning_tokens_ = usage.reasoning_tokens.value_or(0);

    ChoiceText choice(options_);
    gather(choice, delta, usage);
    if (!parsed(usage) || !choice.empty()) {  // a marker makes no chunk
      out_ += opening_;
      choice.write(out_, delta.choice, parsed(usage));
      if (!chat_) first ? write_prompt(delta.choice / options_.n) : void(out_ += R"(,"prompt_token_ids":null)");
      out_ += "}]";
      end_chunk(usage);
    }
    if (!last) {
      if (!out_.empty()) http_->stream(out_);
      return;
    }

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
      whole_[index].write(out_, index, parsed(usage));
      if (!chat_) write_scored_prompt(index);
      out_ += '}';
    }
    out_ += R"(],"service_tier":null)";
    write_fingerprint();
    write_usage(usage);
    if (chat_) write_scored_prompt(0);
    out_ += R"(,"kv_transfer_params":null})";
    http_->send(200, out_);
  }

  void write_scored_prompt(int choice) {
    out_ += R"(,"prompt_logprobs":)";
    out_ += whole_[choice].prompt_logprobs();
    write_prompt(choice / options_.n);
  }

  void write_prompt(int index) {
    std::string ids;
    append_items(ids, prompts_[index].tokens);
    out_ += R"(,"prompt_token_ids":)";
    out_ += options_.return_token_ids ? fmt::format("[{}]", ids) : "null";
    if (!options_.return_prompt_text) return;
    out_ += R"(,"prompt_text":)";
    append_json_string(out_, prompts_[index].text);
  }

  void write_fingerprint() { append_format(out_, R"(,"system_fingerprint":"quire-{}")", version()); }

  void write_usage(const Usage& usage) {
    append_format(out_, R"(,"usage":{{"prompt_tokens":{},"total_tokens":{},"completion_tokens":{})",
                  usage.prompt_tokens, usage.prompt_tokens + usage.completion_tokens, usage.completion_tokens);
    if (options_.report_cached) {
      append_format(out_, R"(,"prompt_tokens_details":{{"cached_tokens":{}}})", usage.cached_tokens);
    } else if (!options_.stream) {
      out_ += R"(,"prompt_tokens_details":null)";
    }
    if (usage.reasoning_tokens) {
      append_format(out_, R"(,"completion_tokens_details":{{"reasoning_tokens":{}}})", *usage.reasoning_tokens);
    }
    out_ += '}';
  }

  std::shared_ptr<HttpReply> http_;
  ReplyOptions options_;
  bool chat_;
  std::string opening_;                // of the reply or of each chunk, up to its first choice
  std::vector<PromptInfo> prompts_;    // only what the reply shows of them
  std::vector<int64_t> echo_lengths_;  // for each prompt, in characters
  std::vector<bool> opened_;           // once the generation has begun: whether each choice has had a delta
  std::vector<ChoiceText> whole_;      // if not streamed
  size_t whole_bytes_ = 0;
  int64_t reasoning_tokens_ = 0;  // as of the last delta of a stream
  std::string out_;
};

}  // namespace

std::pair<int, std::string_view> status_and_type(const Failure& failure) {
  if (failure.kind == Failure::Kind::bad_request) return {400, "BadRequestError"};
  if (failure.kind == Failure::Kind::unavailable) return {503, "Service Unavailable"};
  return {500, "InternalServerError"};
}

std::shared_ptr<Listener> make_reply_writer(std::shared_ptr<HttpReply> http, ReplyOptions options,
                                            std::string_view request_id, std::string_view model) {
  return std::make_shared<ReplyWriter>(std::move(http), std::move(options), request_id, model);
}

}  // namespace quire
