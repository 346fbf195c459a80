#pragma once

#include <string>

#include "layers/loader.h"
#include "layers/pass.h"

namespace quire {

class Embedding {
 public:
  Embedding(Loader& loader, const std::string& name, int64_t vocab_size, int64_t width)
      : memory_(loader.upload(name + ".weight", {vocab_size, width}, loader.precision().dtype)),
        table_(memory_.view(loader.precision().dtype, vocab_size, width)) {}

  Hidden operator()(Pass& pass) const {
    const Tensor residual = pass.rows(pass.scratch.residual, table_.cols);
    pass.backend.take_rows({.table = table_, .indices = pass.batch.ids, .out = residual});
    return {.residual = residual};
  }

 private:
  Buffer memory_;
  Tensor table_;
};

}  // namespace quire
