#include "frontend/roles.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "base/error.h"

namespace quire {
namespace {

using Json = nlohmann::ordered_json;

std::string_view string_in(const Json& object, const char* name) {
  const auto found = object.find(name);
  return found != object.end() && found->is_string() ? found->get_ref<const std::string&>() : std::string_view();
}

bool is_developer(const Json& message) { return string_in(message, "role") == "developer"; }
bool is_system(const Json& message) { return string_in(message, "role") == "system"; }

// A conversation in which message i says "QUIRE_i", or "" if the template refuses it.
std::string trial(std::initializer_list<const char*> roles, const ChatTemplate& chat_template,
                  const ChatOptions& options) {
  Json messages = Json::array();
  for (const char* role : roles) {
    messages.push_back({{"role", role}, {"content", fmt::format("QUIRE_{}", messages.size())}});
  }
  try {
    return chat_template.render(messages, options);
  } catch (const RequestError&) {
    return {};
  }
}

// A template that does not know the role refuses it, leaves it out, or prints it as it would any word.
bool knows_developer(const ChatTemplate& chat_template, const ChatOptions& options) {
  constexpr std::string_view kUnknown = "quirerole";
  const std::string known = trial({"developer", "user"}, chat_template, options);
  std::string unknown = trial({"quirerole", "user"}, chat_template, options);
  for (size_t at = 0; (at = unknown.find(kUnknown, at)) != std::string::npos;) {
    unknown.replace(at, kUnknown.size(), "developer");
  }
  return known.find("QUIRE_0") != std::string::npos && known != unknown;
}

bool takes_later_system(const ChatTemplate& chat_template, const ChatOptions& options) {
  return trial({"system", "user", "system", "user"}, chat_template, options).find("QUIRE_2") != std::string::npos;
}

// Nothing unless it holds only text.
std::optional<std::string> text_of(const Json& message) {
  const auto content = message.find("content");
  if (content == message.end() || content->is_null()) return "";
  if (content->is_string()) return content->get<std::string>();
  if (!content->is_array()) return std::nullopt;
  std::string text;
  for (const Json& part : *content) {
    if (!part.is_string() && (string_in(part, "type") != "text" || !part.contains("text"))) return std::nullopt;
    const Json& words = part.is_string() ? part : part.at("text");
    if (!words.is_string()) return std::nullopt;
    if (&part != &content->front()) text += '\n';
    text += words.get_ref<const std::string&>();
  }
  return text;
}

}  // namespace

std::optional<Json> fit_roles(const Json& messages, bool may_move_system, const ChatTemplate& chat_template,
                              ChatOptions options) {
  if (!messages.is_array() || messages.empty()) return std::nullopt;
  options.continue_final_message = false;
  const bool later_system = may_move_system && std::any_of(messages.begin() + 1, messages.end(), is_system);
  const bool developer = std::any_of(messages.begin(), messages.end(), is_developer);
  const bool misfit = (developer && !knows_developer(chat_template, options)) ||
                      (later_system && !takes_later_system(chat_template, options));
  if (!misfit) return std::nullopt;

  Json fitted = Json::array({Json{{"role", "system"}}});
  std::string joined;
  for (const Json& message : messages) {
    if (!is_system(message) && !is_developer(message)) {
      fitted.push_back(message);
      continue;
    }
    const std::optional<std::string> text = text_of(message);
    if (!text) return std::nullopt;  // the template's own checks say what is wrong
    if (!joined.empty() && !text->empty()) joined += "\n\n";
    joined += *text;
  }
  fitted.front()["content"] = std::move(joined);
  return fitted;
}

}  // namespace quire
