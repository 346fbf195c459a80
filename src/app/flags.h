#pragma once

#include "app/flag_parser.h"
#include "app/serve.h"

// The flags that act, in the sets that commands share. Each keeps a reference to what it sets.
namespace quire {

// Where the model comes from, and how it runs.
void add_model_flags(FlagParser& parser, ModelSource& source, ModelOptions& model);

// How requests are answered, with or without a socket.
void add_generation_flags(FlagParser& parser, ServeOptions& options);

void add_server_flags(FlagParser& parser, ServeOptions& options);

}  // namespace quire
