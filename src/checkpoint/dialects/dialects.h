#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/json.h"
#include "checkpoint/quantization.h"

// Each producer's way to describe a quantized checkpoint, read into one form.
namespace quire::checkpoint {

// Tests a module's full name.
using Modules = std::function<bool(const std::string& module)>;

Modules all_modules();
Modules modules_named(std::string name);
Modules modules_by_glob(std::string glob);
// A glob for any run of the name's dotted parts, so that "layers.1" does not take in "layers.10".
Modules modules_by_parts(const std::string& glob);
// `pattern` is anchored at the start only. If it is invalid, the complaint is about `entry`.
Modules modules_by_regex(const std::string& pattern, const Json& entry);

struct Rule {
  Modules modules;
  QuantScheme scheme;  // the default leaves them unquantized
};

struct Declaration {
  std::string_view method;
  std::vector<Rule> rules;  // the first that matches counts
  bool fp8_kv_cache = false;
};

Declaration read_fp8(const Json& json);
Declaration read_compressed_tensors(const Json& json);
Declaration read_modelopt(const Json& json);  // config.json's quantization_config, or all of hf_quant_config.json
Declaration read_quark(const Json& json);
Declaration read_gptq(const Json& json);
Declaration read_awq(const Json& json);

// Each refuses a size that integer weights cannot have. A group of 0 is a whole channel.
int read_integer_bits(const Json& bits);
int read_integer_group(const Json& size);

// Each refuses any size but QuantScheme::kBlock: `size` is a number, and `sides` a list of two.
void check_group_size(const Json& size);
void check_block_size(const Json& sides);

}  // namespace quire::checkpoint
