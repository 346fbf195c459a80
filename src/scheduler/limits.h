#pragma once

#include "step/executor.h"
#include "step/request.h"

// What a request may ask of an executor. Pure functions, for any thread.
namespace quire {

// Throws RequestError for a request that could never run.
void check_request(const Request& request, const Capacity& capacity, bool chunked_prefill);

// The length, prompt included, at which a checked request's output ends: set by `max_tokens`, the model or the cache.
int length_limit(const Request& request, const Capacity& capacity);

}  // namespace quire
