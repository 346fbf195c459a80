// The routes for probes, scrapers and operators. Each answers without waiting for the engine's step.

#include <strings.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/version.h"
#include "server/api.h"
#include "server/json_text.h"
#include "server/metrics.h"

namespace quire {
namespace {

bool query_flag(std::string_view query, const std::string& name) {
  const std::string pairs = fmt::format("&{}&", query);
  const size_t found = pairs.rfind("&" + name + "=");
  if (found == std::string::npos) return false;
  const size_t start = found + name.size() + 2;
  const std::string value = pairs.substr(start, pairs.find('&', start) - start);
  const auto is_value = [&](const char* word) { return strcasecmp(word, value.c_str()) == 0; };
  if (std::ranges::any_of(std::array{"true", "1", "yes", "on", "t", "y"}, is_value)) return true;
  if (std::ranges::any_of(std::array{"false", "0", "no", "off", "f", "n"}, is_value)) return false;
  throw MalformedRequest(fmt::format("{} must be true or false.", name), name);
}

}  // namespace

void Api::health(const HttpRequest&, const ReplyPtr& reply) const {
  reply->send(frontend_.engine().healthy() && !draining_ ? 200 : 503, {});
}

void Api::version(const HttpRequest&, const ReplyPtr& reply) const {
  reply->send(200, fmt::format(R"({{"version":{}}})", json_string(quire::version())));
}

void Api::load(const HttpRequest&, const ReplyPtr& reply) const {
  reply->send(200, fmt::format(R"({{"server_load":{}}})", frontend_.open_generations()));
}

void Api::metrics(const HttpRequest&, const ReplyPtr& reply) const {
  reply->send_as(200, Metrics::kContentType, metrics_->page(frontend_.engine()));
}

// There is no external cache, so `reset_external` asks for nothing more.
void Api::reset_prefix_cache(const HttpRequest& request, const ReplyPtr& reply) const {
  if (!config_.dev_mode) {
    return reply->send(404, error_json(404, "Not Found", "/reset_prefix_cache needs VLLM_SERVER_DEV_MODE=1."));
  }
  frontend_.engine().reset_prefix_cache(query_flag(request.query, "reset_running_requests"), [reply](bool success) {
    reply->send(200, fmt::format(R"({{"success":{}}})", success));
  });
}

}  // namespace quire
