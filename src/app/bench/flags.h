#pragma once

#include "app/bench/load.h"
#include "app/bench/offline.h"
#include "app/flag_parser.h"

// Each keeps a reference to `options`. The model's flags are not among them.
namespace quire::bench {

void add_flags(FlagParser& parser, LoadOptions& options);
void add_flags(FlagParser& parser, LatencyOptions& options);
void add_flags(FlagParser& parser, ThroughputOptions& options);

}  // namespace quire::bench
