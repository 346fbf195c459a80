#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/json.h"
#include "checkpoint/quantization.h"

// Each producer's way to describe an FP8 checkpoint, read into one form.
namespace quire::checkpoint {

// Tests a module's full name.
using Modules = std::function<bool(const std::string& module)>;

Modules all_modules();
Modules modules_named(std::string name);
Modules modules_by_glob(std::string glob);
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

// Each refuses any size but QuantScheme::kBlock: `size` is a number, and `sides` a list of two.
void check_group_size(const Json& size);
void check_block_size(const Json& sides);

}  // namespace quire::checkpoint
