#include "base/error.h"

namespace quire {

void fail_check(const char* condition, const char* file, int line) {
  throw std::logic_error(fmt::format("internal error at {}:{}: expected {}", file, line, condition));
}

}  // namespace quire
