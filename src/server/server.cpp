#include "server/server.h"

#include <strings.h>

#include <algorithm>
#include <ctime>
#include <optional>
#include <random>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "server/api_reply.h"
#include "server/api_request.h"
#include "server/http.h"
#include "server/json_text.h"

namespace quire {
namespace {

using ReplyPtr = std::shared_ptr<HttpReply>;

constexpr size_t kMaxRequestIdBytes = 256;  // every chunk repeats it

std::string random_id() {
  thread_local std::mt19937_64 random(std::random_device{}());
  return fmt::format("{:016x}", random());
}

bool is_json(const std::string& content_type) {
  const std::string type = content_type.substr(0, content_type.find_first_of("; \t"));
  return strcasecmp(type.c_str(), "application/json") == 0;
}

// A fault handler that lasts as long as this object.
class FaultWatch {
 public:
  FaultWatch(Frontend& frontend, std::function<void(const std::string&)> handler) : frontend_(frontend) {
    frontend_.on_fault(std::move(handler));
  }
  ~FaultWatch() { frontend_.on_fault(nullptr); }

 private:
  Frontend& frontend_;
};

// The routes. Any I/O thread may call.
class Api {
 public:
  Api(const ServerConfig& config, Frontend& frontend) : config_(config), frontend_(frontend) {}

  void handle(const HttpRequest& request, const ReplyPtr& reply) const {
    try {
      route(request, reply);
    } catch (const MalformedRequest& error) {
      reply->send(400, error_json(400, "Bad Request", error.what(), error.param()));
    } catch (const RequestError& error) {
      reply->send(400, error_json(400, "BadRequestError", error.what(), error.param()));
    } catch (const std::exception& error) {
      log::error("A request failed: {}", error.what());
      reply->send(500, error_json(500, "InternalServerError", error.what()));
    }
  }

 private:
  void route(const HttpRequest& request, const ReplyPtr& reply) const {
    const auto allows = [&](std::string_view method) {
      if (request.method == method || (request.method == "HEAD" && method == "GET")) return true;
      reply->send(405, error_json(405, "Method Not Allowed", fmt::format("{} takes {}.", request.path, method)));
      return false;
    };
    if (request.path == "/v1/completions") {
      if (allows("POST")) generate(Route::completions, request, reply);
    } else if (request.path == "/v1/chat/completions") {
      if (allows("POST")) generate(Route::chat, request, reply);
    } else if (request.path == "/v1/models") {
      if (allows("GET")) reply->send(200, models());
    } else if (request.path == "/health") {
      if (allows("GET")) reply->send(frontend_.engine().healthy() ? 200 : 503, {});
    } else {
      reply->send(404, error_json(404, "Not Found", fmt::format("There is no route {}.", request.path)));
    }
  }

  void generate(Route route, const HttpRequest& http, const ReplyPtr& reply) const {
    // A browser lets any page post the other types to a local server without asking.
    if (!is_json(http.content_type)) throw MalformedRequest("The Content-Type must be application/json.");
    ApiRequest request = parse_request(route, http.body);
    if (!request.model.empty() && std::ranges::count(config_.model_names, request.model) == 0) {
      const std::string message = fmt::format("The model `{}` does not exist.", request.model);
      return reply->send(404, error_json(404, "NotFoundError", message, "model"));
    }

    if (!http.request_id.empty()) request.request_id = http.request_id;
    if (request.request_id.empty()) request.request_id = random_id();
    if (request.request_id.size() > kMaxRequestIdBytes) {
      throw MalformedRequest(fmt::format("request_id must be at most {} bytes.", kMaxRequestIdBytes), "request_id");
    }
    auto writer = make_reply_writer(reply, request.reply, request.request_id, config_.model_names.front(),
                                    config_.prompt_tokens_details);
    const Frontend::GenerationId id = frontend_.generate(std::move(request.generation), std::move(writer));
    reply->on_disconnect([&frontend = frontend_, id] { frontend.cancel(id); });
  }

  std::string models() const {
    std::string models;
    for (const std::string& name : config_.model_names) {
      next_item(models) += fmt::format(
          R"({{"id":{0},"object":"model","created":{1},"owned_by":"quire","root":{2},"parent":null,"max_model_len":{3},)"
          R"("permission":[{{"id":"modelperm-{4}","object":"model_permission","created":{1},)"
          R"("allow_create_engine":false,"allow_sampling":true,"allow_logprobs":true,"allow_search_indices":false,)"
          R"("allow_view":true,"allow_fine_tuning":false,"organization":"*","group":null,"is_blocking":false}}]}})",
          json_string(name), started_, json_string(config_.model), frontend_.engine().capacity().model_len,
          random_id());
    }
    return fmt::format(R"({{"object":"list","data":[{}]}})", models);
  }

  const ServerConfig& config_;
  Frontend& frontend_;
  std::time_t started_ = std::time(nullptr);
};

}  // namespace

Server::Server(ServerConfig config)
    : config_(std::move(config)),
      http_(std::make_unique<HttpServer>(HttpConfig{
          .host = config_.host,
          .port = config_.port,
          .keep_alive_seconds = config_.keep_alive_seconds,
          .access_log = config_.access_log,
          .error_body = [](int status, std::string_view message) { return error_json(status, "Bad Request", message); },
      })) {
  if (config_.model_names.empty()) config_.model_names.push_back(config_.model);
}

Server::~Server() = default;

void Server::run(Frontend& frontend) {
  std::optional<std::string> fault;
  {
    const FaultWatch watch(frontend, [&](const std::string& reason) {
      fault = reason;
      http_->stop();
    });
    const Api api(config_, frontend);
    http_->run([&](const HttpRequest& request, const ReplyPtr& reply) { api.handle(request, reply); },
               [&] { frontend.close(); });
  }
  if (fault) fail("The engine has stopped: {}", *fault);
  log::info("Stopped");
}

}  // namespace quire
