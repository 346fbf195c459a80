#include "cuda/shared_library.h"

#include <dlfcn.h>
#include <glob.h>

#include <cstdlib>

#include "base/error.h"

namespace quire::cuda {

SharedLibrary::SharedLibrary(const char* file, std::string_view need, std::string_view remedy,
                             std::vector<std::string> folders)
    : file_(file), handle_(dlopen(file, RTLD_LAZY)) {
  if (handle_) return;
  const std::string reason = dlerror();
  folders.insert(folders.begin(), toolkit_folder() + "/lib64");
  for (const std::string& folder : folders) {
    glob_t found{};
    glob(fmt::format("{}/{}", folder, file).c_str(), GLOB_NOCHECK, nullptr, &found);
    for (size_t i = 0; i < found.gl_pathc && !handle_; ++i) handle_ = dlopen(found.gl_pathv[i], RTLD_LAZY);
    globfree(&found);
    if (handle_) return;
  }
  fail("{} ({}): {}", need, reason, remedy);
}

void* SharedLibrary::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (!address) fail("{} lacks the function {}", file_, name);
  return address;
}

std::string toolkit_folder() {
  const char* home = std::getenv("CUDA_HOME");
  return home ? home : "/usr/local/cuda";
}

}  // namespace quire::cuda
