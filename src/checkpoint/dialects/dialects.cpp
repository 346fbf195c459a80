#include "checkpoint/dialects/dialects.h"

#include <fnmatch.h>
#include <pcre2.h>

#include <algorithm>
#include <array>

#include "base/error.h"

namespace quire::checkpoint {
namespace {

bool is_block(const Json& size) { return size && size.integer(-1, 1 << 30) == QuantScheme::kBlock; }

}  // namespace

Modules all_modules() {
  return [](const std::string&) { return true; };
}

Modules modules_named(std::string name) {
  return [name = std::move(name)](const std::string& module) { return module == name; };
}

Modules modules_by_glob(std::string glob) {
  return [glob = std::move(glob)](const std::string& module) {
    return fnmatch(glob.c_str(), module.c_str(), FNM_NOESCAPE) == 0;
  };
}

Modules modules_by_parts(const std::string& glob) {
  return [parts = modules_by_glob("*." + glob + ".*")](const std::string& module) { return parts("." + module + "."); };
}

Modules modules_by_regex(const std::string& pattern, const Json& entry) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  const std::shared_ptr<pcre2_code> code(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                                                       PCRE2_ANCHORED, &error, &offset, nullptr),
                                         pcre2_code_free);
  if (!code) {
    std::array<char, 256> reason{};
    pcre2_get_error_message(error, reinterpret_cast<PCRE2_UCHAR*>(reason.data()), reason.size());
    entry.reject(fmt::format("a valid regular expression ({})", reason.data()));
  }
  return [code, pattern](const std::string& module) {
    const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data(pcre2_match_data_create(1, nullptr),
                                                                                   pcre2_match_data_free);
    const int result =
        pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(module.data()), module.size(), 0, 0, data.get(), nullptr);
    if (result < PCRE2_ERROR_NOMATCH) fail("the quantization pattern {} is too costly to match on {}", pattern, module);
    return result != PCRE2_ERROR_NOMATCH;
  };
}

int read_integer_bits(const Json& bits) {
  const auto count = static_cast<int>(bits.integer(1, 64));
  if (count != 4 && count != 8) bits.refuse("integer weights must have 4 or 8 bits");
  return count;
}

int read_integer_group(const Json& size) {
  const auto inputs = static_cast<int>(size.integer(-1, 1 << 30));
  if (inputs != -1 && inputs != 32 && inputs != 64 && inputs != 128) {
    size.refuse("it must be 32, 64, 128, or -1 for a whole channel");
  }
  return std::max(inputs, 0);
}

void check_group_size(const Json& size) {
  if (!is_block(size)) size.refuse(fmt::format("it must be {}", QuantScheme::kBlock));
}

void check_block_size(const Json& sides) {
  if (!sides.is_array() || sides.items().size() != 2 || !std::ranges::all_of(sides.items(), is_block)) {
    sides.refuse(fmt::format("blocks must be [{0}, {0}]", QuantScheme::kBlock));
  }
}

}  // namespace quire::checkpoint
