// Compiled once for each instruction set. The linker keeps one copy of an inline function, perhaps the one with the
// widest instructions, so code in this folder calls none from outside it except Highway's: not even std::min.

#include "cpu/kernels.h"

#include "cpu/simd/attention.h"
#include "cpu/simd/integer_rows.h"
#include "cpu/simd/integers.h"
#include "cpu/simd/product.h"
#include "cpu/simd/rope.h"
#include "cpu/simd/rows.h"

namespace quire::cpu::QUIRE_ISA {

constinit const Kernels kKernels = {
    .bf16_dot = kBf16Dot,
    .convert = convert,
    .quantize = quantize,
    .add_norm = add_norm,
    .silu_mul = silu_mul,
    .activate = activate,
    .attend = attend,
    .cap_logits = cap_logits,
    .rope_store = rope_store,
    .multiply_panel = multiply_panel,
    .multiply_integers = multiply_integers,
    .prepare_row = prepare_row,
    .largest = largest,
    .sum_exp = sum_exp,
};

}  // namespace quire::cpu::QUIRE_ISA
