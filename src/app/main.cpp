#include <unistd.h>

#include <cstdio>
#include <exception>
#include <new>
#include <string_view>

#include "app/command_line.h"
#include "base/error.h"
#include "base/log.h"

namespace quire {
namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;

Environment read_environment() {
  Environment environment;
  for (char** entry = environ; *entry; ++entry) {
    const std::string_view text = *entry;
    if (const size_t equals = text.find('='); equals != text.npos) {
      environment.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return environment;
}

int run(const Command& command) {
  log::set_level(command.log_level);
  for (const std::string& notice : command.notices) log::warning("{}", notice);
  if (const auto* text = std::get_if<std::string>(&command.action)) fmt::print("{}", *text);
  if (const auto* options = std::get_if<ServeOptions>(&command.action)) serve(*options);
  if (const auto* options = std::get_if<InspectOptions>(&command.action)) inspect(*options);
  if (const auto* options = std::get_if<PerplexityOptions>(&command.action)) perplexity(*options);
  if (const auto* options = std::get_if<BatchOptions>(&command.action)) run_batch(*options);
  if (const auto* options = std::get_if<ClientOptions>(&command.action)) run_client(*options);
  if (const auto* options = std::get_if<bench::LoadOptions>(&command.action)) bench::run(*options);
  if (const auto* options = std::get_if<bench::LatencyOptions>(&command.action)) bench::run(*options);
  if (const auto* options = std::get_if<bench::ThroughputOptions>(&command.action)) bench::run(*options);
  const auto* test = std::get_if<SelftestCommand>(&command.action);
  const bool passed = !test || selftest(*test);
  if (std::fflush(stdout) != 0) fail("cannot write to standard output");
  return passed ? 0 : kFailed;
}

}  // namespace
}  // namespace quire

int main(int argc, char** argv) {
  int status = quire::kBadUsage;
  try {
    const quire::Command command = quire::parse_command_line({argv + 1, argv + argc}, quire::read_environment());
    status = quire::kFailed;
    return quire::run(command);
  } catch (const std::bad_alloc&) {
    std::fputs("quire: error: the host is out of memory\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "quire: error: %s\n", error.what());
  }
  return status;
}
