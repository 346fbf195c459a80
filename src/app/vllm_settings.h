#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

// The flags and environment variables of vLLM that Quire does not act on. One that only tunes vLLM's machinery gets a
// notice. One that asks for a feature which Quire lacks throws Error, unless its value asks for nothing.
namespace quire {

using Environment = std::map<std::string, std::string, std::less<>>;

// Returns the words that are left, with `-` for `_` in the names of flags.
std::vector<std::string> sift_flags(std::span<const std::string> words, std::vector<std::string>& notices);

// Give it only the variables that nothing has read. Those for the server matter only when `serving`.
void sift_environment(const Environment& environment, bool serving, std::vector<std::string>& notices);

}  // namespace quire
