#include "server/api.h"

#include <strings.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "server/api_reply.h"
#include "server/gate.h"
#include "server/json_text.h"
#include "server/messages.h"
#include "server/metrics.h"

namespace quire {
namespace {

constexpr size_t kMaxRequestIdBytes = 256;  // every chunk repeats it

class UnknownModel : public Error {
 public:
  using Error::Error;
};

bool is_json(const std::string& content_type) {
  const std::string type = content_type.substr(0, content_type.find_first_of("; \t"));
  return strcasecmp(type.c_str(), "application/json") == 0;
}

}  // namespace

struct Api::Entry {
  enum Takes : uint8_t { get, post, get_or_post, json };  // `json` is a POST with a JSON body

  std::string_view path;
  Takes takes;
  void (Api::*handler)(const HttpRequest&, const ReplyPtr&) const;
  // Writes the body of this route's errors.
  std::string (*error)(int status, std::string_view type, std::string_view message,
                       std::string_view param) = error_json;

  bool allows(std::string_view method) const {
    if (method == "POST") return takes != get;
    return (method == "GET" || method == "HEAD") && (takes == get || takes == get_or_post);
  }
};

const Api::Entry* Api::find_route(std::string_view path) {
  static constexpr auto kRoutes = std::to_array<Entry>({
      {"/v1/completions", Entry::json, &Api::completions},
      {"/v1/chat/completions", Entry::json, &Api::chat},
      {"/v1/responses", Entry::json, &Api::responses},
      {"/v1/responses/{id}", Entry::get_or_post, &Api::stored_response},
      {"/v1/messages", Entry::json, &Api::messages, messages_error_json},
      {"/v1/messages/count_tokens", Entry::json, &Api::count_message_tokens, messages_error_json},
      {"/v1/models", Entry::get, &Api::models},
      {"/invocations", Entry::json, &Api::invocations},
      {"/tokenize", Entry::json, &Api::tokenize},
      {"/detokenize", Entry::json, &Api::detokenize},
      {"/health", Entry::get, &Api::health},
      {"/ping", Entry::get_or_post, &Api::health},
      {"/version", Entry::get, &Api::version},
      {"/load", Entry::get, &Api::load},
      {"/metrics", Entry::get, &Api::metrics},
      {"/reset_prefix_cache", Entry::post, &Api::reset_prefix_cache},
  });
  if (path.starts_with("/v1/responses/")) path = "/v1/responses/{id}";
  const auto* found = std::ranges::find(kRoutes, path, &Entry::path);
  return found == kRoutes.end() ? nullptr : found;
}

Api::Api(const ServerConfig& config, Frontend& frontend)
    : config_(config),
      frontend_(frontend),
      metrics_(std::make_shared<Metrics>(config.served_name(), frontend.engine().capacity().model_len)) {
  frontend_.observe(metrics_);
}

Api::~Api() { frontend_.observe(nullptr); }

void Api::drain() {
  frontend_.drain();
  draining_ = true;
}

void Api::handle(const HttpRequest& request, const ReplyPtr& reply) const {
  const Entry* route = find_route(request.path);
  const auto refuse = [&](int status, std::string_view type, std::string_view message, std::string_view param = {}) {
    reply->send(status, (route ? route->error : error_json)(status, type, message, param));
  };
  if (!route) return refuse(404, "Not Found", fmt::format("There is no route {}.", request.path));
  if (!route->allows(request.method)) {
    const char* method = route->takes == Entry::get ? "GET" : "POST";
    return refuse(405, "Method Not Allowed", fmt::format("{} takes {}.", request.path, method));
  }
  try {
    // A browser lets any page post the other types to a local server without asking.
    if (route->takes == Entry::json && !is_json(request.content_type)) {
      throw MalformedRequest("The Content-Type must be application/json.");
    }
    (this->*route->handler)(request, reply);
  } catch (const UnknownModel& error) {
    refuse(404, "NotFoundError", error.what(), "model");
  } catch (const MalformedRequest& error) {
    refuse(400, "Bad Request", error.what(), error.param());
  } catch (const RequestError& error) {
    refuse(400, "BadRequestError", error.what(), error.param());
  } catch (const Overloaded& error) {
    refuse(503, "Service Unavailable", error.what());
  } catch (const std::exception& error) {
    log::error("A request failed: {:?}", std::string_view(error.what()));
    refuse(500, "InternalServerError", error.what());
  }
}

void Api::check_model(const std::string& model) const {
  if (model.empty() || model == config_.served_name() || std::ranges::count(config_.model_names, model) > 0) return;
  throw UnknownModel(fmt::format("The model `{}` does not exist.", model));
}

std::string Api::request_id(const HttpRequest& request, const std::string& from_body) const {
  const std::string& id = request.request_id.empty() ? from_body : request.request_id;
  if (id.size() > kMaxRequestIdBytes) {
    throw MalformedRequest(fmt::format("request_id must be at most {} bytes.", kMaxRequestIdBytes), "request_id");
  }
  return id.empty() ? random_id() : id;
}

void Api::start(const HttpRequest& request, GenerationRequest generation, std::shared_ptr<Listener> writer,
                const ReplyPtr& reply) const {
  generation.priority = parse_priority_header(request.header("x-vllm-priority")).value_or(generation.priority);
  const Frontend::GenerationId id = frontend_.generate(std::move(generation), std::move(writer));
  reply->on_disconnect([&frontend = frontend_, id] { frontend.cancel(id); });
}

void Api::completions(const HttpRequest& request, const ReplyPtr& reply) const {
  generate(Route::completions, request, reply);
}

void Api::chat(const HttpRequest& request, const ReplyPtr& reply) const { generate(Route::chat, request, reply); }

void Api::generate(Route route, const HttpRequest& request, const ReplyPtr& reply) const {
  ApiRequest parsed = parse_request(route, request.body, config_.reply);
  check_model(parsed.model);
  parsed.generation.id = request_id(request, parsed.request_id);
  auto writer = make_reply_writer(reply, std::move(parsed.reply), parsed.generation.id, config_.served_name());
  start(request, std::move(parsed.generation), std::move(writer), reply);
}

void Api::models(const HttpRequest&, const ReplyPtr& reply) const {
  std::string models;
  for (const std::string& name : config_.model_names.empty() ? std::vector{config_.model} : config_.model_names) {
    next_item(models) += fmt::format(
        R"({{"id":{0},"object":"model","created":{1},"owned_by":"quire","root":{2},"parent":null,"max_model_len":{3},)"
        R"("permission":[{{"id":"modelperm-{4}","object":"model_permission","created":{1},)"
        R"("allow_create_engine":false,"allow_sampling":true,"allow_logprobs":true,"allow_search_indices":false,)"
        R"("allow_view":true,"allow_fine_tuning":false,"organization":"*","group":null,"is_blocking":false}}]}})",
        json_string(name), started_, json_string(config_.model), frontend_.engine().capacity().model_len, random_id());
  }
  reply->send(200, fmt::format(R"({{"object":"list","data":[{}]}})", models));
}

}  // namespace quire
