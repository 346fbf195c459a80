#include "grammar/mask_filler.h"

#include <algorithm>
#include <exception>

namespace quire {
namespace {

void run(MaskJob& job) {
  job.needed = false;
  job.error.clear();
  try {
    job.needed = job.matcher->fill(job.bits);
  } catch (const std::exception& error) {
    job.error = error.what();
  }
  if (!job.needed) std::ranges::fill(job.bits, ~0U);
}

}  // namespace

void MaskFiller::fill(std::span<MaskJob> jobs) {
  if (threads_ < 2 || jobs.size() < 2) {
    std::ranges::for_each(jobs, run);
    return;
  }
  if (!pool_) pool_ = std::make_unique<ThreadPool>(threads_);
  pool_->for_each(std::ssize(jobs), [&](int64_t index, int) { run(jobs[static_cast<size_t>(index)]); });
}

}  // namespace quire
