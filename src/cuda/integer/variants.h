#pragma once

#include <cstddef>
#include <utility>

#include "cuda/integer/product.h"

namespace quire::cuda::integer {

// Calls `launch.operator()<type, bits, tile>()` for the product and for one of `kTiles` tiles.
template <size_t kTiles>
void launch_variant(const Product& product, size_t tile, auto launch) {
  const auto launch_if = [&]<DType kType, int kBits, size_t kTile>() {
    if constexpr (is_built(kType, kBits)) {
      if (product.type == kType && product.layout.bits == kBits && tile == kTile) {
        launch.template operator()<kType, kBits, kTile>();
      }
    }
  };
  [&]<size_t... kEach>(std::index_sequence<kEach...>) {
    (launch_if.template operator()<DType::bf16, 4, kEach>(), ...);
    (launch_if.template operator()<DType::bf16, 8, kEach>(), ...);
    (launch_if.template operator()<DType::f16, 4, kEach>(), ...);
    (launch_if.template operator()<DType::f16, 8, kEach>(), ...);
  }(std::make_index_sequence<kTiles>());
}

}  // namespace quire::cuda::integer
