#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

namespace quire {

// How a message's content reaches the template: in a form that the template is found to read, or always in one.
enum class ContentFormat : uint8_t { automatic, text, parts };

// What a chat template is given besides the messages. The pointers are borrowed; a null pointer and a JSON null both
// mean that the request has no such field.
struct ChatOptions {
  const nlohmann::ordered_json* tools = nullptr;      // a list, as in the OpenAI request
  const nlohmann::ordered_json* documents = nullptr;  // a list of objects
  const nlohmann::ordered_json* kwargs = nullptr;     // an object: `chat_template_kwargs`
  bool add_generation_prompt = true;
  bool continue_final_message = false;  // leave the last message open; excludes add_generation_prompt
  ContentFormat content_format = ContentFormat::automatic;
  const std::string* source = nullptr;  // a template's text, never a path, to use in place of the loaded one
};

// Turns a conversation into the model's prompt, as Transformers does. Copies share one parsed template, and any number
// of threads may render at once.
class ChatTemplate {
 public:
  // The template of a model without one: `render` refuses.
  ChatTemplate() = default;

  // Reads the templates and special tokens in a model's folder. `replacement`, the value of --chat-template, is the
  // path of a template or its text, and is used in place of the model's own. Throws Error if it is bad; a model whose
  // own template is missing or bad still loads, and `render` then says why it cannot chat.
  static ChatTemplate load(const std::filesystem::path& folder, const std::optional<std::string>& replacement = {});

  // `messages` is the list in an OpenAI request. The result holds its own special tokens, so tokenize it without adding
  // any. Throws RequestError for a bad message and for whatever the template raises.
  std::string render(const nlohmann::ordered_json& messages, const ChatOptions& options = {}) const;

 private:
  struct Parts;
  std::shared_ptr<const Parts> parts_;
};

}  // namespace quire
