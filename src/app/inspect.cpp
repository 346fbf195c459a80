#include "app/inspect.h"

#include <string>
#include <vector>

#include "app/load.h"
#include "base/log_capture.h"
#include "checkpoint/checkpoint.h"
#include "server/tls.h"

namespace quire {

void inspect(const InspectOptions& options) {
  ServeOptions serve = options.serve;
  serve.model.dry = true;
  TlsContext::load(serve.server.tls);
  check_frontend_config(serve.frontend);
  const ModelFolders folders = locate_without_weights(serve.source);

  // The report is what `serve` logs as it starts.
  log::Capture capture(log::Level::info);
  std::vector<std::string> lines;
  if (folders.tokenizer.empty()) {
    const auto executor =
        load_executor(Checkpoint(folders.model, checkpoint_options(serve.source, folders)), serve.model);
    lines = capture.lines();
  } else {
    with_frontend(serve, folders, [&](Frontend& /*frontend*/) { lines = capture.lines(); });
  }

  for (const std::string& line : lines) fmt::print("{}\n", line);
  if (!folders.has_weights && !serve.source.random_weights) {
    fmt::print(
        "Note: there are no weight files here, so this follows from config.json: no tensor or scale was checked\n");
  }
  if (folders.tokenizer.empty()) {
    fmt::print(
        "Note: there is no tokenizer.json here, so the tokenizer, the template and the parsers were not checked\n");
  }
}

}  // namespace quire
