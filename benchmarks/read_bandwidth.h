#pragma once

namespace quire {

// The fastest that a kernel which does nothing else reads 4 GiB of random data from the GPU's memory, in TB/s.
double read_bandwidth();

}  // namespace quire
