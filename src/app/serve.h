#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "app/model_options.h"
#include "app/model_source.h"
#include "server/server.h"

namespace quire {

struct ServeOptions {
  ModelSource source;
  ModelOptions model;
  ServerConfig server;
  uint64_t seed = 0;
  std::string generation_config = "auto";
  std::string override_generation_config;  // a JSON object
  std::optional<std::string> chat_template;
};

// Serves until SIGINT or SIGTERM. Throws Error if it cannot start, or if the engine dies.
void serve(const ServeOptions& options);

}  // namespace quire
