// Renders chats for the Python tests. Each line of input is one model, {"folder", "template", "requests"}, and gets one
// line of output: a list with {"prompt"} or {"error", "param"} for each request, or {"load_error"}.

#include <nlohmann/json.hpp>

#include <iostream>

#include "base/error.h"
#include "text/chat_template.h"

namespace {

using Json = nlohmann::ordered_json;

const Json* member(const Json& object, const char* key) { return object.contains(key) ? &object[key] : nullptr; }

Json render(const quire::ChatTemplate& chat, const Json& request) {
  const quire::ChatOptions options{.tools = member(request, "tools"),
                                   .documents = member(request, "documents"),
                                   .kwargs = member(request, "kwargs"),
                                   .add_generation_prompt = request.value("add_generation_prompt", true),
                                   .continue_final_message = request.value("continue_final_message", false)};
  try {
    return {{"prompt", chat.render(request["messages"], options)}};
  } catch (const quire::RequestError& error) {
    return {{"error", error.what()}, {"param", error.param()}};
  }
}

Json run(const Json& model) {
  std::optional<std::string> replacement;
  if (model["template"].is_string()) replacement = model["template"];
  quire::ChatTemplate chat;
  try {
    chat = quire::ChatTemplate::load(model["folder"].get<std::string>(), replacement);
  } catch (const quire::Error& error) {
    return {{"load_error", error.what()}};
  }
  Json results = Json::array();
  for (const Json& request : model["requests"]) results.push_back(render(chat, request));
  return results;
}

}  // namespace

int main() {
  std::ios::sync_with_stdio(false);
  for (std::string line; std::getline(std::cin, line);) std::cout << run(Json::parse(line)).dump() << '\n';
}
