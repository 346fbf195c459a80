#pragma once

#include <memory>

#include "backend/backend.h"

namespace quire {

// A back end that makes the choices of `real` and counts memory as if it were taken there, but loads and runs nothing.
// Whatever is downloaded from it is zeros.
std::unique_ptr<Backend> make_dry_backend(std::shared_ptr<const Backend> real);

}  // namespace quire
