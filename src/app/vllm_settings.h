#pragma once

#include <string>
#include <vector>

#include "app/flag_parser.h"

// The flags and environment variables of vLLM that Quire does not act on. One that only tunes vLLM's machinery gets a
// notice. One that asks for a feature which Quire lacks throws Error, unless its value asks for nothing.
namespace quire {

// With `batch`, also those of `vllm run-batch`.
void add_vllm_flags(FlagParser& parser, bool batch);

// Lists the flags whose name holds `keyword`, under their reasons.
std::string vllm_flags_help(std::string_view keyword);

// Give it only the variables that nothing has read. Those for the server matter only when `serving`.
void sift_environment(const Environment& environment, bool serving, std::vector<std::string>& notices);

}  // namespace quire
