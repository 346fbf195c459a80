#include "server/api_request.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

namespace quire {
namespace {

using Json = nlohmann::ordered_json;  // templates print objects in the client's order

struct Unsupported {
  std::string_view name;
  std::string_view neutral = "null";  // as JSON; null is accepted for all
};

// Every field of vLLM's that would change the result and is not built. To build one, take it out of this table.
constexpr auto kUnsupported = std::to_array<Unsupported>({
    {"allowed_token_ids"},
    {"bad_words", "[]"},
    {"best_of", "1"},
    {"cache_salt"},
    {"chat_template"},
    {"ec_transfer_params", "{}"},
    {"echo", "false"},
    {"frequency_penalty", "0"},
    {"guided_choice"},
    {"guided_grammar"},
    {"guided_json"},
    {"guided_regex"},
    {"guided_whitespace_pattern"},
    {"kv_transfer_params", "{}"},
    {"length_penalty", "1"},
    {"logit_bias", "{}"},
    {"logits_processors", "[]"},
    {"logprob_token_ids", "[]"},
    {"min_tokens", "0"},
    {"mm_payload"},
    {"mm_processor_kwargs", "{}"},
    {"presence_penalty", "0"},
    {"priority", "0"},
    {"prompt_embeds"},
    {"prompt_logprobs"},
    {"repetition_detection"},
    {"repetition_penalty", "1"},
    {"response_format", R"({"type": "text"})"},
    {"return_prompt_text", "false"},
    {"return_token_offsets", "false"},
    {"return_weight_versions", "false"},
    {"routed_experts_prompt_start", "0"},
    {"stream_interval", "1"},
    {"structural_tag"},
    {"structured_outputs"},
    {"suffix", R"("")"},
    {"thinking_token_budget"},
    {"tool_choice", R"("none")"},
    {"truncate_prompt_tokens"},
    {"use_beam_search", "false"},
    {"vllm_xargs", "{}"},
    {"watermarking", "false"},
});

constexpr size_t kMaxDepth = 64;      // copying and rendering a value recurse
constexpr size_t kMaxMembers = 1024;  // an ordered object takes quadratic time to build
constexpr int kDefaultCompletionTokens = 16;

// Cheaper than the parser's callbacks, and done before anything is built.
void check_limits(std::string_view body) {
  std::vector<size_t> members{0};  // of each open value
  for (size_t at = 0; at < body.size(); ++at) {
    const char byte = body[at];
    if (byte == '"') {
      ++at;
      while (at < body.size() && body[at] != '"') at += body[at] == '\\' ? 2 : 1;
    } else if (byte == '[' || byte == '{') {
      if (members.size() > kMaxDepth)
        throw MalformedRequest(fmt::format("The JSON is nested over {} deep.", kMaxDepth));
      members.push_back(0);
    } else if ((byte == ']' || byte == '}') && members.size() > 1) {
      members.pop_back();
    } else if (byte == ':' && ++members.back() > kMaxMembers) {
      throw MalformedRequest(fmt::format("A JSON object has more than {} members.", kMaxMembers));
    }
  }
}

std::shared_ptr<Json> parse_body(std::string_view body) {
  check_limits(body);
  try {
    auto json = std::make_shared<Json>(Json::parse(body));
    if (!json->is_object()) throw MalformedRequest("The body must be a JSON object.");
    return json;
  } catch (const Json::exception& error) {
    // The library's message starts with its own error code, and ends with as much of the body as it last read.
    std::string_view message = error.what();
    message.remove_prefix(message.find(' ') + 1);
    throw MalformedRequest(fmt::format("The body is not valid JSON: {}", message.substr(0, 300)));
  }
}

[[noreturn]] void malformed(std::string_view name, std::string_view expected) {
  throw MalformedRequest(fmt::format("{} must be {}.", name, expected), std::string(name));
}

template <class T>
T convert(const Json& value, std::string_view name) {
  if constexpr (std::is_same_v<T, bool>) {
    if (!value.is_boolean()) malformed(name, "true or false");
  } else if constexpr (std::is_same_v<T, std::string>) {
    if (!value.is_string()) malformed(name, "a string");
  } else if constexpr (std::is_floating_point_v<T>) {
    if (!value.is_number()) malformed(name, "a number");
  } else {
    constexpr int kBits = std::numeric_limits<T>::digits;
    bool fits = false;
    if (value.is_number_unsigned()) {
      fits = std::in_range<T>(value.get<uint64_t>());
    } else if (value.is_number_integer()) {
      fits = std::in_range<T>(value.get<int64_t>());
    } else if (value.is_number()) {  // some clients write every number with a point
      const double number = value.get<double>();
      fits = number == std::trunc(number) && std::abs(number) < std::ldexp(1.0, kBits);
    }
    if (!fits) malformed(name, fmt::format("an integer of at most {} bits", kBits + 1));
  }
  return value.get<T>();
}

template <class T>
std::vector<T> convert_list(const Json& value, std::string_view name) {
  if (!value.is_array()) malformed(name, "a list");
  std::vector<T> items;
  items.reserve(value.size());
  for (const Json& item : value) items.push_back(convert<T>(item, name));
  return items;
}

// A null field is the same as a missing one.
const Json* find(const Json& object, std::string_view name) {
  const auto found = object.find(name);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

const Json* find(const Json& object, std::string_view name, Json::value_t type) {
  const Json* value = find(object, name);
  if (value && value->type() != type) malformed(name, type == Json::value_t::array ? "a list" : "an object");
  return value;
}

template <class T>
std::optional<T> get(const Json& object, std::string_view name) {
  const Json* value = find(object, name);
  return value ? std::optional(convert<T>(*value, name)) : std::nullopt;
}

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

// Templates read it as a variable, and those with a switch for thinking get that too.
void apply_reasoning_effort(Json& body) {
  const auto effort = get<std::string>(body, "reasoning_effort");
  if (!effort) return;
  constexpr std::array kEfforts{"none", "minimal", "low", "medium", "high", "xhigh", "max"};
  if (std::ranges::count(kEfforts, *effort) == 0) {
    malformed("reasoning_effort", "none, minimal, low, medium, high, xhigh or max");
  }
  find(body, "chat_template_kwargs", Json::value_t::object);
  Json& kwargs = body["chat_template_kwargs"];
  kwargs["reasoning_effort"] = *effort;
  if (!find(kwargs, "enable_thinking")) kwargs["enable_thinking"] = *effort != "none";
}

Conversation read_conversation(const std::shared_ptr<Json>& body) {
  apply_reasoning_effort(*body);  // first, since it may move the members
  const Json* messages = find(*body, "messages", Json::value_t::array);
  if (!messages) malformed("messages", "given");
  const Json* tools = find(*body, "tools", Json::value_t::array);
  if (tools && tools->empty()) tools = nullptr;
  if (tools && !find(*body, "tool_choice")) {
    throw RequestError(R"(tool_choice is "auto" by default, which is not supported: set it to "none".)", "tool_choice");
  }
  return {.messages = {body, messages},
          .options = {.tools = tools,
                      .documents = find(*body, "documents", Json::value_t::array),
                      .kwargs = find(*body, "chat_template_kwargs", Json::value_t::object),
                      .add_generation_prompt = get<bool>(*body, "add_generation_prompt").value_or(true),
                      .continue_final_message = get<bool>(*body, "continue_final_message").value_or(false)}};
}

std::optional<int> read_chat_logprobs(const Json& body) {
  const int top = get<int>(body, "top_logprobs").value_or(0);
  if (get<bool>(body, "logprobs").value_or(false)) return top;
  if (top != 0) throw RequestError("When using top_logprobs, logprobs must be set to true.", "top_logprobs");
  return std::nullopt;
}

OutputOptions read_output_options(const Json& body) {
  OutputOptions options{.include_stop_str_in_output = get<bool>(body, "include_stop_str_in_output").value_or(false),
                        .ignore_eos = get<bool>(body, "ignore_eos").value_or(false),
                        .skip_special_tokens = get<bool>(body, "skip_special_tokens").value_or(true)};
  if (const Json* stop = find(body, "stop")) {
    options.stop =
        stop->is_array() ? convert_list<std::string>(*stop, "stop") : std::vector{convert<std::string>(*stop, "stop")};
  }
  if (const Json* ids = find(body, "stop_token_ids"))
    options.stop_token_ids = convert_list<Token>(*ids, "stop_token_ids");
  return options;
}

GenerationRequest read_generation(Route route, const std::shared_ptr<Json>& json) {
  const Json& body = *json;
  GenerationRequest request{.add_special_tokens = get<bool>(body, "add_special_tokens"),
                            .n = get<int>(body, "n").value_or(1),
                            .max_tokens = get<int>(body, "max_tokens"),
                            .temperature = get<double>(body, "temperature"),
                            .top_k = get<int>(body, "top_k"),
                            .top_p = get<double>(body, "top_p"),
                            .min_p = get<double>(body, "min_p"),
                            .output = read_output_options(body)};
  if (const auto seed = get<int64_t>(body, "seed"); seed && *seed != -1) request.seed = static_cast<uint64_t>(*seed);
  if (route == Route::completions) {
    request.prompts = read_prompts(body);
    request.logprobs = get<int>(body, "logprobs");
    request.max_tokens = request.max_tokens.value_or(kDefaultCompletionTokens);
  } else {
    request.prompts.emplace_back(read_conversation(json));
    request.logprobs = read_chat_logprobs(body);
    if (const auto limit = get<int>(body, "max_completion_tokens")) request.max_tokens = limit;
  }
  return request;
}

ReplyOptions read_reply_options(Route route, const Json& body, const GenerationRequest& generation) {
  ReplyOptions options{.route = route,
                       .n = generation.n,
                       .logprobs = generation.logprobs,
                       .stream = get<bool>(body, "stream").value_or(false),
                       .return_token_ids = get<bool>(body, "return_token_ids").value_or(false),
                       .tokens_as_token_ids = get<bool>(body, "return_tokens_as_token_ids").value_or(false)};
  if (const Json* stream = find(body, "stream_options", Json::value_t::object); stream && !stream->empty()) {
    if (!options.stream) throw RequestError("stream_options can only be set when stream is true.", "stream_options");
    options.include_usage = get<bool>(*stream, "include_usage").value_or(false);
    options.continuous_usage = get<bool>(*stream, "continuous_usage_stats").value_or(false) && options.include_usage;
  }
  return options;
}

}  // namespace

ApiRequest parse_request(Route route, std::string_view body) {
  const std::shared_ptr<Json> json = parse_body(body);
  refuse_unsupported(*json);
  ApiRequest request{.model = get<std::string>(*json, "model").value_or(""),
                     .request_id = get<std::string>(*json, "request_id").value_or(""),
                     .generation = read_generation(route, json)};
  request.reply = read_reply_options(route, *json, request.generation);
  return request;
}

}  // namespace quire
