#include <algorithm>
#include <utility>

#include "server/block_writer.h"
#include "server/messages.h"

namespace quire {
namespace {

// Clients need a thinking block to have one, and send it back unread.
constexpr std::string_view kSignature = "unsigned";

std::string error_object(int status, std::string_view message) {
  const char* type = status == 401   ? "authentication_error"
                     : status == 404 ? "not_found_error"
                     : status == 413 ? "request_too_large"
                     : status == 503 ? "overloaded_error"
                     : status < 500  ? "invalid_request_error"
                                     : "api_error";
  return fmt::format(R"({{"type":"{}","message":{}}})", type, json_string(message));
}

class MessagesWriter final : public BlockWriter {
 public:
  MessagesWriter(std::shared_ptr<HttpReply> http, ReplyOptions options, std::string_view request_id,
                 std::string_view model)
      : BlockWriter(std::move(http), std::move(options)),
        opening_(fmt::format(R"({{"id":{},"type":"message","role":"assistant","model":{})",
                             json_string(fmt::format("msg_{}", request_id)), json_string(model))) {}

 private:
  using Kind = Block::Kind;

  void write_start(const Usage& usage) override {
    Usage before = usage;
    before.completion_tokens = 0;
    event("message_start", R"(,"message":{},"content":[],"stop_reason":null,"stop_sequence":null,"usage":{}}})",
          opening_, usage_object(before));
  }

  void write_open(size_t index) override {
    event("content_block_start", R"(,"index":{},"content_block":{})", index, block_object(blocks()[index], ""));
  }

  void write_piece(size_t index, std::string_view text, std::string_view) override {
    switch (blocks()[index].kind) {
      case Kind::reasoning: return delta_event(index, "thinking_delta", "thinking", text);
      case Kind::text: return delta_event(index, "text_delta", "text", text);
      case Kind::call: return delta_event(index, "input_json_delta", "partial_json", text);
    }
  }

  void write_close(size_t index) override {
    if (blocks()[index].kind == Kind::reasoning) delta_event(index, "signature_delta", "signature", kSignature);
    event("content_block_stop", R"(,"index":{})", index);
  }

  void write_end(const Delta& last, const Usage& usage) override {
    event("message_delta", R"(,"delta":{{{}}},"usage":{})", stop_members(last), usage_object(usage));
    event("message_stop", "");
  }

  void write_failure(const Failure& failure) override {
    event("error", R"(,"error":{})", error_object(status_and_type(failure).first, failure.message));
  }

  std::string whole(const Delta& last, const Usage& usage) const override {
    std::string content;
    for (const Block& block : blocks()) next_item(content) += block_object(block, kSignature);
    return fmt::format(R"({},"content":[{}],{},"usage":{}}})", opening_, content, stop_members(last),
                       usage_object(usage));
  }

  std::string refusal(const Failure& failure) const override {
    return messages_error_json(status_and_type(failure).first, {}, failure.message, {});
  }

  void delta_event(size_t index, std::string_view type, std::string_view name, std::string_view text) {
    event("content_block_delta", R"(,"index":{},"delta":{{"type":"{}","{}":{}}})", index, type, name,
          json_string(text));
  }

  static std::string block_object(const Block& block, std::string_view signature) {
    if (block.kind == Kind::call) {
      return fmt::format(R"({{"type":"tool_use","id":{},"name":{},"input":{}}})", json_string(block.call_id),
                         json_string(block.name), is_json_object(block.text) ? block.text : "{}");
    }
    if (block.kind == Kind::text) return fmt::format(R"({{"type":"text","text":{}}})", json_string(block.text));
    return fmt::format(R"({{"type":"thinking","thinking":{},"signature":"{}"}})", json_string(block.text), signature);
  }

  // An agent runs calls only after "tool_use", so a named tool gets that too, unlike in a chat, and so do calls that a
  // stop string has left whole.
  std::string stop_members(const Delta& last) const {
    const auto is_cut = [](const Block& block) { return block.kind == Kind::call && !is_json_object(block.text); };
    const auto* stop = std::get_if<std::string>(&last.stop_reason);
    if (stop && (last.calls == 0 || std::ranges::any_of(blocks(), is_cut))) {
      return fmt::format(R"("stop_reason":"stop_sequence","stop_sequence":{})", json_string(*stop));
    }
    const char* reason = last.finish != FinishReason::stop ? "max_tokens" : last.calls > 0 ? "tool_use" : "end_turn";
    return fmt::format(R"("stop_reason":"{}","stop_sequence":null)", reason);
  }

  // Here the prompt's length is the sum of the input counts.
  std::string usage_object(const Usage& usage) const {
    if (!options().report_cached) {
      return fmt::format(R"({{"input_tokens":{},"output_tokens":{}}})", usage.prompt_tokens, usage.completion_tokens);
    }
    return fmt::format(
        R"({{"input_tokens":{},"cache_read_input_tokens":{},"cache_creation_input_tokens":0,"output_tokens":{}}})",
        usage.prompt_tokens - usage.cached_tokens, usage.cached_tokens, usage.completion_tokens);
  }

  std::string opening_;  // of the message object, up to its content
};

}  // namespace

std::shared_ptr<Listener> make_messages_writer(std::shared_ptr<HttpReply> http, ReplyOptions options,
                                               std::string_view request_id, std::string_view model) {
  return std::make_shared<MessagesWriter>(std::move(http), std::move(options), request_id, model);
}

std::string messages_error_json(int status, std::string_view, std::string_view message, std::string_view) {
  return fmt::format(R"({{"type":"error","error":{}}})", error_object(status, message));
}

}  // namespace quire
