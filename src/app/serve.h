#pragma once

#include <optional>
#include <string>

#include "app/model_options.h"
#include "app/model_source.h"
#include "base/function_ref.h"
#include "frontend/frontend.h"
#include "server/server_config.h"

namespace quire {

struct ServeOptions {
  ModelSource source;
  ModelOptions model;
  ServerConfig server;
  FrontendConfig frontend;  // but for what the checkpoint and `model` decide
  std::string generation_config = "auto";
  std::string override_generation_config;  // a JSON object
  std::optional<std::string> chat_template;
};

// For a command that makes its own requests, of which none may be turned away.
ServeOptions without_queue_limits(ServeOptions options);

// Loads the model, and keeps it for as long as `use` runs.
void with_frontend(const ServeOptions& options, FunctionRef<void(Frontend&)> use);

// The same, with files that have been found already.
void with_frontend(const ServeOptions& options, const ModelFolders& folders, FunctionRef<void(Frontend&)> use);

// Serves until SIGINT or SIGTERM. Throws Error if it cannot start, or if the engine dies.
void serve(const ServeOptions& options);

}  // namespace quire
