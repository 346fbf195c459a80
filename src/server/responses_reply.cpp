#include <ctime>
#include <utility>

#include "server/block_writer.h"
#include "server/responses.h"

namespace quire {
namespace {

// The name here of a chat request's field.
std::string_view own_name(std::string_view param) {
  if (param == "max_tokens") return "max_output_tokens";
  if (param == "messages") return "input";
  if (param == "reasoning_effort") return "reasoning.effort";
  return param == "response_format" ? "text.format" : param;
}

class ResponsesWriter final : public BlockWriter {
 public:
  ResponsesWriter(std::shared_ptr<HttpReply> http, ReplyOptions options, std::string_view request_id,
                  std::string_view model, std::string_view settings, ClientTools tools)
      : BlockWriter(std::move(http), std::move(options)),
        tools_(std::move(tools)),
        request_id_(request_id),
        opening_(fmt::format(R"({{"id":{},"object":"response","created_at":{},"model":{}{})",
                             json_string("resp_" + request_id_), std::time(nullptr), json_string(model), settings)) {}

 private:
  using Kind = Block::Kind;

  void write_start(const Usage&) override {
    const std::string empty = response("in_progress", "null");
    response_event("response.created", empty);
    response_event("response.in_progress", empty);
  }

  void write_open(size_t index) override {
    place_ = fmt::format(R"(,"item_id":{},"output_index":{})", item_id(index), index);
    item_event("response.output_item.added", index, "in_progress");
    const Block& block = blocks()[index];
    if (block.kind == Kind::call) return;
    place_ += R"(,"content_index":0)";
    part_event(block.kind == Kind::text ? "response.content_part.added" : "response.reasoning_part.added", block);
  }

  void write_piece(size_t index, std::string_view text, std::string_view logprobs) override {
    if (tool_of(blocks()[index]).custom) return;  // only whole arguments show whether they hold the input or are it
    const Kind kind = blocks()[index].kind;
    if (kind == Kind::text) {
      return event("response.output_text.delta", R"(,"sequence_number":{}{},"delta":{},"logprobs":[{}])", sequence_++,
                   place_, json_string(text), logprobs);
    }
    event(kind == Kind::call ? "response.function_call_arguments.delta" : "response.reasoning_text.delta",
          R"(,"sequence_number":{}{},"delta":{})", sequence_++, place_, json_string(text));
  }

  void write_close(size_t index) override {
    const Block& block = blocks()[index];
    const ClientTool tool = tool_of(block);
    const std::string text = json_string(tool.custom ? custom_input(block.text) : block.text);
    if (tool.custom) {
      event("response.custom_tool_call_input.delta", R"(,"sequence_number":{}{},"delta":{})", sequence_++, place_,
            text);
      event("response.custom_tool_call_input.done", R"(,"sequence_number":{}{},"input":{})", sequence_++, place_, text);
    } else if (block.kind == Kind::call) {
      event("response.function_call_arguments.done", R"(,"sequence_number":{}{},"name":{},"arguments":{})", sequence_++,
            place_, json_string(tool.name), text);
    } else if (block.kind == Kind::text) {
      event("response.output_text.done", R"(,"sequence_number":{}{},"text":{},"logprobs":[{}])", sequence_++, place_,
            text, block.logprobs);
      part_event("response.content_part.done", block);
    } else {
      event("response.reasoning_text.done", R"(,"sequence_number":{}{},"text":{})", sequence_++, place_, text);
      part_event("response.reasoning_part.done", block);
    }
    item_event("response.output_item.done", index, end_status(block));
  }

  void write_end(const Delta& last, const Usage& usage) override {
    response_event(blocks().back().cut ? "response.incomplete" : "response.completed", whole(last, usage));
  }

  // The event is documented with the error's members at its top, but OpenAI's client raises only for a nested `error`.
  void write_failure(const Failure& failure) override {
    const std::string_view param = own_name(failure.param);
    const std::string error =
        fmt::format(R"("code":"{}","message":{},"param":{})",
                    failure.kind == Failure::Kind::bad_request ? "invalid_prompt" : "server_error",
                    json_string(failure.message), param.empty() ? "null" : json_string(param));
    event("error", R"(,"sequence_number":{0},{1},"error":{{"type":"{2}",{1}}})", sequence_++, error,
          status_and_type(failure).second);
    response_event("response.failed", response("failed", "null", fmt::format("{{{}}}", error)));
  }

  std::string whole(const Delta&, const Usage& usage) const override {
    return response(end_status(blocks().back()),
                    fmt::format(R"({{"input_tokens":{},"input_tokens_details":{{"cached_tokens":{},)"
                                R"("cache_write_tokens":0}},"output_tokens":{},)"
                                R"("output_tokens_details":{{"reasoning_tokens":{}}},"total_tokens":{}}})",
                                usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens,
                                usage.reasoning_tokens.value_or(0), usage.prompt_tokens + usage.completion_tokens));
  }

  std::string refusal(const Failure& failure) const override {
    const auto [status, type] = status_and_type(failure);
    return error_json(status, type, failure.message, own_name(failure.param));
  }

  void response_event(std::string_view type, std::string_view object) {
    event(type, R"(,"sequence_number":{},"response":{})", sequence_++, object);
  }

  void item_event(std::string_view type, size_t index, std::string_view status) {
    event(type, R"(,"sequence_number":{},"output_index":{},"item":{})", sequence_++, index, item(index, status));
  }

  void part_event(std::string_view type, const Block& block) {
    event(type, R"(,"sequence_number":{}{},"part":{})", sequence_++, place_, part(block));
  }

  // The model may call what it was not offered.
  ClientTool tool_of(const Block& block) const {
    const auto found = block.kind == Kind::call ? tools_.find(block.name) : tools_.end();
    return found == tools_.end() ? ClientTool{.name = block.name} : found->second;
  }

  static std::string_view end_status(const Block& block) { return block.cut ? "incomplete" : "completed"; }

  static std::string part(const Block& block) {
    const std::string text = json_string(block.text);
    if (block.kind == Kind::reasoning) return fmt::format(R"({{"type":"reasoning_text","text":{}}})", text);
    return fmt::format(R"({{"type":"output_text","text":{},"annotations":[],"logprobs":[{}]}})", text, block.logprobs);
  }

  std::string item_id(size_t index) const {
    const Kind kind = blocks()[index].kind;
    const char* prefix = kind == Kind::text ? "msg" : kind == Kind::call ? "fc" : "rs";
    if (tool_of(blocks()[index]).custom) prefix = "ctc";
    return json_string(fmt::format("{}_{}_{}", prefix, request_id_, index));
  }

  std::string item(size_t index, std::string_view status) const {
    const Block& block = blocks()[index];
    std::string out = fmt::format(R"({{"id":{},"status":"{}",)", item_id(index), status);
    if (block.kind == Kind::call) {
      const ClientTool tool = tool_of(block);
      append_format(out, R"("call_id":{},"name":{},)", json_string(block.call_id), json_string(tool.name));
      if (!tool.group.empty()) append_format(out, R"("namespace":{},)", json_string(tool.group));
      if (tool.custom) {
        append_format(out, R"("type":"custom_tool_call","input":{}}})", json_string(custom_input(block.text)));
      } else {
        append_format(out, R"("type":"function_call","arguments":{}}})", json_string(block.text));
      }
    } else {
      out += block.kind == Kind::text ? R"("type":"message","role":"assistant")" : R"("type":"reasoning","summary":[])";
      append_format(out, R"(,"content":[{}]}})", status == "in_progress" ? "" : part(block));
    }
    return out;
  }

  std::string response(std::string_view status, std::string_view usage, std::string_view error = "null") const {
    std::string items;
    for (size_t index = 0; index < blocks().size(); ++index)
      next_item(items) += item(index, end_status(blocks()[index]));
    return fmt::format(R"({},"status":"{}","incomplete_details":{},"error":{},"output":[{}],"usage":{}}})", opening_,
                       status, status == "incomplete" ? R"({"reason":"max_output_tokens"})" : "null", error, items,
                       usage);
  }

  ClientTools tools_;
  std::string request_id_;
  std::string opening_;  // of the response object: all that never changes
  std::string place_;    // the members by which an event names the open item
  int64_t sequence_ = 0;
};

}  // namespace

std::shared_ptr<Listener> make_responses_writer(std::shared_ptr<HttpReply> http, ReplyOptions options,
                                                std::string_view request_id, std::string_view model,
                                                std::string_view settings, ClientTools tools) {
  return std::make_shared<ResponsesWriter>(std::move(http), std::move(options), request_id, model, settings,
                                           std::move(tools));
}

}  // namespace quire
