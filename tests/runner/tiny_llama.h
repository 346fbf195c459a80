#pragma once

#include <filesystem>

namespace quire {

// A temporary folder with a seeded random Llama: two layers, heads of 64 in groups of two, a `k_scale` of 0.25 and a
// `v_scale` of 0.5. Its attention is peaked, so that a wrong key or value shows in the logits.
class TinyLlama {
 public:
  TinyLlama();
  TinyLlama(const TinyLlama&) = delete;
  TinyLlama& operator=(const TinyLlama&) = delete;
  ~TinyLlama();

  const std::filesystem::path& folder() const { return folder_; }

 private:
  std::filesystem::path folder_;
};

}  // namespace quire
