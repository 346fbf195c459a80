#include "server/api_request.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <memory>
#include <utility>
#include <vector>

#include "server/grammar_fields.h"
#include "server/json_fields.h"

namespace quire {
namespace {

using namespace fields;

struct Unsupported {
  std::string_view name;
  std::string_view neutral = "null";  // as JSON; null is accepted for all
};

// Every field of vLLM's that would change the result and is not built. To build one, take it out of this table.
constexpr auto kUnsupported = std::to_array<Unsupported>({
    {"best_of", "1"},
    {"ec_transfer_params", "{}"},
    {"kv_transfer_params", "{}"},
    {"logits_processors", "[]"},
    {"mm_payload"},
    {"mm_processor_kwargs", "{}"},
    {"prompt_embeds"},
    {"return_token_offsets", "false"},
    {"return_weight_versions", "false"},
    {"routed_experts_prompt_start", "0"},
    {"suffix", R"("")"},
    {"use_beam_search", "false"},
    {"vllm_xargs", "{}"},
    {"watermarking", "false"},
});

constexpr int kDefaultCompletionTokens = 16;

void refuse_unsupported(const Json& body) {
  for (const auto& [name, neutral] : kUnsupported) {
    const Json* value = find(body, name);
    if (value && *value != Json::parse(neutral)) {
      throw RequestError(fmt::format("{} is not supported: leave it out, or set it to {}.", name, neutral),
                         std::string(name));
    }
  }
}

// A text, a list of ids, or a list of either.
std::vector<Prompt> read_prompts(const Json& body) {
  const auto read_one = [](const Json& prompt) -> Prompt {
    if (prompt.is_string()) return prompt.get<std::string>();
    if (!prompt.is_array()) malformed("prompt", "a string, a list of token ids, or a list of either");
    return convert_list<Token>(prompt, "prompt");
  };
  const Json* prompt = find(body, "prompt");
  if (!prompt) malformed("prompt", "given");
  std::vector<Prompt> prompts;
  if (prompt->is_array() && !prompt->empty() && !prompt->front().is_number()) {
    for (const Json& each : *prompt) prompts.push_back(read_one(each));
  } else {
    prompts.push_back(read_one(*prompt));
  }
  return prompts;
}

void read_tool_choice(const Json& body, Conversation& conversation) {
  const Json* choice = find(body, "tool_choice");
  if (!choice) return;
  const Json* function = find(*choice, "function");
  const Json* name = function ? find(*function, "name") : nullptr;
  if (*choice == "none") {
    conversation.tool_choice = ToolChoice::none;
  } else if (*choice == "auto") {
    conversation.tool_choice = ToolChoice::automatic;
  } else if (*choice == "required") {
    conversation.tool_choice = ToolChoice::required;
  } else if (name && name->is_string()) {
    conversation.tool_choice = ToolChoice::named;
    conversation.tool_name = name->get<std::string>();
  } else {
    malformed("tool_choice", R"("none", "auto", "required" or {"type": "function", "function": {"name": ...}})");
  }
}

std::optional<int> read_chat_logprobs(const Json& body) {
  const int top = get<int>(body, "top_logprobs").value_or(0);
  if (get<bool>(body, "logprobs").value_or(false)) return top;
  if (top != 0) throw RequestError("When using top_logprobs, logprobs must be set to true.", "top_logprobs");
  return std::nullopt;
}

OutputOptions read_output_options(const Json& body) {
  // Only tokenizers written in Python put spaces there, so both values give the same text.
  get<bool>(body, "spaces_between_special_tokens");
  OutputOptions options{.stop_token_ids = get_list<Token>(body, "stop_token_ids"),
                        .include_stop_str_in_output = get<bool>(body, "include_stop_str_in_output").value_or(false),
                        .ignore_eos = get<bool>(body, "ignore_eos").value_or(false),
                        .skip_special_tokens = get<bool>(body, "skip_special_tokens"),
                        .include_reasoning = get<bool>(body, "include_reasoning").value_or(true),
                        .stream_interval = get<int>(body, "stream_interval")};
  if (const Json* stop = find(body, "stop")) {
    options.stop =
        stop->is_array() ? convert_list<std::string>(*stop, "stop") : std::vector{convert<std::string>(*stop, "stop")};
  }
  return options;
}

std::vector<TokenBias> read_logit_bias(const Json& body) {
  std::vector<TokenBias> biases;
  const Json* map = find(body, "logit_bias", Json::value_t::object);
  if (!map) return biases;
  for (const auto& [key, value] : map->get_ref<const Json::object_t&>()) {
    Token token = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), token);
    if (error != std::errc() || end != key.data() + key.size() || !value.is_number()) {
      malformed("logit_bias", "a map from token ids to numbers");
    }
    constexpr double kMost = std::numeric_limits<float>::max();
    biases.push_back({token, static_cast<float>(std::clamp(value.get<double>(), -kMost, kMost))});
  }
  return biases;
}

RepetitionLimit read_repetition(const Json& body) {
  const Json* limit = find(body, "repetition_detection", Json::value_t::object);
  if (!limit) return {};
  const int min_size = get<int>(*limit, "min_pattern_size").value_or(0);
  return {.min_size = min_size == 0 ? 1 : min_size,
          .max_size = get<int>(*limit, "max_pattern_size").value_or(0),
          .count = get<int>(*limit, "min_count").value_or(0)};
}

std::optional<Truncation> read_truncation(const Json& body) {
  const std::string side = get<std::string>(body, "truncation_side").value_or("left");
  if (side != "left" && side != "right") malformed("truncation_side", R"("left" or "right")");
  const auto tokens = get<int>(body, "truncate_prompt_tokens");
  if (!tokens) return std::nullopt;
  return Truncation{.tokens = *tokens, .keep_start = side == "right"};
}

void read_completion(const Json& body, GenerationRequest& request) {
  request.prompts = read_prompts(body);
  const Json* logprobs = find(body, "logprobs");  // a chat's boolean counts as 0 or 1, as in vLLM
  request.logprobs = logprobs && logprobs->is_boolean() ? int{logprobs->get<bool>()} : get<int>(body, "logprobs");
  request.max_tokens = request.max_tokens.value_or(kDefaultCompletionTokens);
  request.echo = get<bool>(body, "echo").value_or(false);
}

void read_chat(const std::shared_ptr<Json>& body, GenerationRequest& request) {
  request.prompts.emplace_back(read_conversation(body));
  request.logprobs = read_chat_logprobs(*body);
  if (const auto limit = get<int>(*body, "max_completion_tokens")) request.max_tokens = limit;
  request.return_prompt_text = get<bool>(*body, "return_prompt_text").value_or(false);
}

// Empty if it is not there, or not a string: the template's renderer refuses a bad message.
std::string text_in(const Json& object, std::string_view name) {
  const Json* value = find(object, name);
  return value && value->is_string() ? value->get<std::string>() : std::string();
}

std::string text_of_message(const Json& message) {
  const Json* content = find(message, "content");
  if (!content || !content->is_array()) return text_in(message, "content");
  std::string text;
  for (const Json& part : *content) {
    if (&part != &content->front()) text += '\n';
    text += part.is_string() ? part.get<std::string>() : text_in(part, "text");
  }
  return text;
}

// Who answers, and what a chat's `echo` repeats: the message that the answer continues.
void read_chat_reply(const Conversation& conversation, const ReplyConfig& config, ReplyOptions& options) {
  options.has_tools = conversation.options.tools != nullptr && conversation.tool_choice != ToolChoice::none;
  if (conversation.messages->empty()) return;
  const Json& last = conversation.messages->back();
  const std::string last_role = text_in(last, "role");
  options.role = conversation.options.add_generation_prompt ? config.response_role : last_role;
  if (options.echo && last_role == options.role) options.echoed_message = text_of_message(last);
}

ReplyOptions read_reply_options(Route route, const Json& body, const GenerationRequest& generation,
                                const ReplyConfig& config) {
  ReplyOptions options{
      .route = route,
      .n = generation.n,
      .logprobs = generation.logprob_token_ids.empty() ? generation.logprobs : -1,
      .stream = get<bool>(body, "stream").value_or(false),
      .echo = get<bool>(body, "echo").value_or(false),
      .return_token_ids = get<bool>(body, "return_token_ids").value_or(false),
      .return_prompt_text = generation.return_prompt_text,
      .tokens_as_token_ids = get<bool>(body, "return_tokens_as_token_ids").value_or(config.return_tokens_as_token_ids),
      .report_cached = config.prompt_tokens_details,
      .include_reasoning = generation.output.include_reasoning};
  if (const Json* stream = find(body, "stream_options", Json::value_t::object); stream && !stream->empty()) {
    if (!options.stream) throw RequestError("stream_options can only be set when stream is true.", "stream_options");
    options.include_usage = get<bool>(*stream, "include_usage").value_or(false);
    options.continuous_usage = get<bool>(*stream, "continuous_usage_stats").value_or(false) && options.include_usage;
  }
  if (config.force_include_usage) options.include_usage = options.continuous_usage = true;
  if (route == Route::chat) read_chat_reply(std::get<Conversation>(generation.prompts.front()), config, options);
  return options;
}

// A stream has no place for them but a completion's echo.
void settle_prompt_logprobs(const ReplyOptions& reply, GenerationRequest& request) {
  if (reply.stream && request.prompt_logprobs.value_or(0) != 0) {
    throw RequestError("prompt_logprobs are not available when stream is true.", "prompt_logprobs");
  }
  if (reply.stream) request.prompt_logprobs.reset();
  const bool shown = reply.route == Route::completions || !reply.stream;
  if (reply.echo && shown && !request.prompt_logprobs) request.prompt_logprobs = request.logprobs;
  if (request.max_tokens == 0 && !request.logprob_token_ids.empty()) {
    throw RequestError("logprob_token_ids scores the output, so max_tokens cannot be 0.", "logprob_token_ids");
  }
}

}  // namespace

Conversation read_conversation(const std::shared_ptr<Json>& json) {
  const Json& body = *json;
  const Json* messages = find(body, "messages", Json::value_t::array);
  if (!messages) malformed("messages", "given");
  const Json* tools = find(body, "tools", Json::value_t::array);
  Conversation conversation{
      .messages = {json, messages},
      .options = {.tools = tools && !tools->empty() ? tools : nullptr,
                  .documents = find(body, "documents", Json::value_t::array),
                  .kwargs = find(body, "chat_template_kwargs", Json::value_t::object),
                  .add_generation_prompt = get<bool>(body, "add_generation_prompt").value_or(true),
                  .continue_final_message = get<bool>(body, "continue_final_message").value_or(false)},
      .chat_template = get<std::string>(body, "chat_template"),
      .reasoning_effort = get<std::string>(body, "reasoning_effort"),
      .parallel_tool_calls = get<bool>(body, "parallel_tool_calls").value_or(true)};
  read_tool_choice(body, conversation);
  return conversation;
}

GenerationRequest read_common_fields(const Json& body) {
  refuse_unsupported(body);
  GenerationRequest request{.add_special_tokens = get<bool>(body, "add_special_tokens"),
                            .n = get<int>(body, "n").value_or(1),
                            .max_tokens = get<int>(body, "max_tokens"),
                            .temperature = get<double>(body, "temperature"),
                            .top_k = get<int>(body, "top_k"),
                            .top_p = get<double>(body, "top_p"),
                            .min_p = get<double>(body, "min_p"),
                            .output = read_output_options(body),
                            .repetition_penalty = get<double>(body, "repetition_penalty"),
                            .frequency_penalty = get<double>(body, "frequency_penalty"),
                            .presence_penalty = get<double>(body, "presence_penalty"),
                            .logit_bias = read_logit_bias(body),
                            .bad_words = get_list<std::string>(body, "bad_words"),
                            .min_tokens = get<int>(body, "min_tokens").value_or(0),
                            .thinking_token_budget = get<int>(body, "thinking_token_budget"),
                            .repetition = read_repetition(body),
                            .grammar = read_grammar(body),
                            .logprob_token_ids = get_list<Token>(body, "logprob_token_ids"),
                            .prompt_logprobs = get<int>(body, "prompt_logprobs"),
                            .truncation = read_truncation(body),
                            .priority = get<int>(body, "priority").value_or(0),
                            .cache_salt = get<std::string>(body, "cache_salt")};
  if (const auto seed = get<int64_t>(body, "seed"); seed && *seed != -1) request.seed = static_cast<uint64_t>(*seed);
  if (find(body, "allowed_token_ids")) request.allowed_token_ids = get_list<Token>(body, "allowed_token_ids");
  return request;
}

ApiRequest parse_request(Route route, std::string_view body, const ReplyConfig& config) {
  const std::shared_ptr<Json> json = parse_body(body);
  ApiRequest request{.model = get<std::string>(*json, "model").value_or(""),
                     .request_id = get<std::string>(*json, "request_id").value_or(""),
                     .generation = read_common_fields(*json)};
  route == Route::chat ? read_chat(json, request.generation) : read_completion(*json, request.generation);
  request.reply = read_reply_options(route, *json, request.generation, config);
  settle_prompt_logprobs(request.reply, request.generation);
  return request;
}

std::optional<int> parse_priority_header(std::string_view value) {
  if (value.starts_with('+')) value.remove_prefix(1);
  int priority = 0;
  const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), priority);
  if (error == std::errc::invalid_argument || end != value.data() + value.size()) return std::nullopt;
  if (error != std::errc()) throw RequestError("The header X-Vllm-Priority must fit in 32 bits.", "priority");
  return priority;
}

}  // namespace quire
