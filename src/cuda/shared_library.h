#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace quire::cuda {

// One of NVIDIA's libraries, opened at run time and never closed.
class SharedLibrary {
 public:
  // Looks where the loader does, then in the toolkit, then in `folders`, which may hold wildcards. If it is in none,
  // throws Error with `need`, the loader's reason and `remedy`.
  SharedLibrary(const char* file, std::string_view need, std::string_view remedy,
                std::vector<std::string> folders = {});

  template <class Function>
  void find(Function& function, const char* name) const {
    function = reinterpret_cast<Function>(symbol(name));
  }

 private:
  void* symbol(const char* name) const;

  const char* file_;
  void* handle_;
};

std::string toolkit_folder();

}  // namespace quire::cuda
