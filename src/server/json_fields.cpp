#include "server/json_fields.h"

namespace quire::fields {
namespace {

constexpr size_t kMaxDepth = 64;      // copying and rendering a value recurse
constexpr size_t kMaxMembers = 1024;  // an ordered object takes quadratic time to build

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

}  // namespace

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

void malformed(std::string_view name, std::string_view expected) {
  throw MalformedRequest(fmt::format("{} must be {}.", name, expected), std::string(name));
}

const Json* find(const Json& object, std::string_view name) {
  const auto found = object.find(name);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

const Json* find(const Json& object, std::string_view name, Json::value_t type) {
  const Json* value = find(object, name);
  if (value && value->type() != type) malformed(name, type == Json::value_t::array ? "a list" : "an object");
  return value;
}

}  // namespace quire::fields
