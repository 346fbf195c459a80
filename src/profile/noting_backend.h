#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"
#include "backend/tracer.h"
#include "profile/timeline.h"

namespace quire::profile {

struct Notes {
  std::unique_ptr<Tracer> tracer;
  std::vector<Call>* calls = nullptr;  // of the step that is being enqueued, if any
};

// Passes everything on to `real`, and notes each op and each replay of a graph. `notes` must outlive it.
std::unique_ptr<Backend> make_noting_backend(std::unique_ptr<Backend> real, Notes& notes);

}  // namespace quire::profile
