#pragma once

#include <atomic>
#include <ctime>
#include <memory>
#include <string>
#include <string_view>

#include "frontend/frontend.h"
#include "server/api_request.h"
#include "server/http.h"
#include "server/server_config.h"

namespace quire {

class Metrics;

// The routes. It needs no socket: any HttpReply will do. API keys and CORS are the Gate's, in front of it.
class Api {
 public:
  using ReplyPtr = std::shared_ptr<HttpReply>;

  // Both must outlive it.
  Api(const ServerConfig& config, Frontend& frontend);
  ~Api();

  // From any thread. It neither waits nor throws: a refusal goes to `reply` too. A request with a JSON body must have
  // the `content_type` "application/json".
  void handle(const HttpRequest& request, const ReplyPtr& reply) const;

  // From now on health is 503 and new generations are refused. The open ones go on.
  void drain();

 private:
  struct Entry;
  static const Entry* find_route(std::string_view path);

  // For the handlers. Each throws what `handle` turns into an error reply.
  void check_model(const std::string& model) const;  // an empty name passes
  // The header's, else the body's, else a random one.
  std::string request_id(const HttpRequest& request, const std::string& from_body) const;
  // Generates, and cancels if the client leaves.
  void start(const HttpRequest& request, GenerationRequest generation, std::shared_ptr<Listener> writer,
             const ReplyPtr& reply) const;

  void completions(const HttpRequest& request, const ReplyPtr& reply) const;
  void chat(const HttpRequest& request, const ReplyPtr& reply) const;
  void generate(Route route, const HttpRequest& request, const ReplyPtr& reply) const;
  void responses(const HttpRequest& request, const ReplyPtr& reply) const;
  void stored_response(const HttpRequest& request, const ReplyPtr& reply) const;
  void messages(const HttpRequest& request, const ReplyPtr& reply) const;
  void count_message_tokens(const HttpRequest& request, const ReplyPtr& reply) const;

  void models(const HttpRequest& request, const ReplyPtr& reply) const;

  // In api_text.cpp.
  void tokenize(const HttpRequest& request, const ReplyPtr& reply) const;
  void detokenize(const HttpRequest& request, const ReplyPtr& reply) const;
  void invocations(const HttpRequest& request, const ReplyPtr& reply) const;

  // In api_operations.cpp.
  void health(const HttpRequest& request, const ReplyPtr& reply) const;
  void version(const HttpRequest& request, const ReplyPtr& reply) const;
  void load(const HttpRequest& request, const ReplyPtr& reply) const;
  void metrics(const HttpRequest& request, const ReplyPtr& reply) const;
  void reset_prefix_cache(const HttpRequest& request, const ReplyPtr& reply) const;

  const ServerConfig& config_;
  Frontend& frontend_;
  std::shared_ptr<Metrics> metrics_;
  std::atomic<bool> draining_{false};
  std::time_t started_ = std::time(nullptr);
};

}  // namespace quire
