#include "checkpoint/quantization.h"

#include "checkpoint/folder.h"

namespace quire {
namespace {

using Stored = QuantScheme::Weights;
using Input = QuantScheme::Input;
constexpr QuantScheme kStatic{Stored::fp8_tensor, Input::static_tensor};
constexpr QuantScheme kDynamic{Stored::fp8_channel, Input::dynamic_token};
constexpr QuantScheme kBlocks{Stored::fp8_block, Input::dynamic_group};
constexpr QuantScheme kWide{};

const std::string kTensor = R"({"type": "float", "num_bits": 8, "strategy": "tensor"})";
const std::string kChannel = R"({"type": "float", "group_size": -1})";
const std::string kToken = R"({"type": "float", "strategy": "token", "dynamic": true})";
const std::string kBlock = R"({"type": "float", "strategy": "block", "block_structure": [128, 128]})";
const std::string kGroup = R"({"type": "float", "group_size": 128, "dynamic": true})";

std::string group(std::string_view targets, std::string_view weights = kTensor, std::string_view input = kTensor) {
  return fmt::format(R"({{"targets": [{}], "weights": {}, "input_activations": {}}})", targets, weights, input);
}

std::string only(const std::string& group) { return R"("config_groups": {"g": )" + group + "}"; }

class Quantized : public FolderTest {
 protected:
  Quantization read(std::string_view members, std::string_view key = "quantization_config") const {
    return read_as("compressed-tensors", members, key);
  }

  Quantization read_as(std::string_view method, std::string_view members,
                       std::string_view key = "quantization_config") const {
    write_config(fmt::format(R"("{}": {{"quant_method": "{}", {}}})", key, method, members));
    return Quantization::read(folder_);
  }

  void expect_refusals(std::string_view method, const std::vector<std::pair<std::string, std::string>>& cases) const {
    for (const auto& test : cases) expect_error([&] { read_as(method, test.first); }, test.second);
  }
};

TEST_F(Quantized, IgnoreBeatsANameWhichBeatsAPatternWhichBeatsAClass) {
  const Quantization quantization = read(
      fmt::format(R"("ignore": ["lm_head", "re:.*\\.0\\.", "re:mlp"], "config_groups": {{"a": {}, "b": {}}})",
                  group(R"("Linear", "model.2.mlp.up", "model.0.mlp.up")"), group(R"("re:.*mlp")", kChannel, kToken)));
  EXPECT_EQ(quantization.method(), "compressed-tensors");
  EXPECT_FALSE(quantization.declares_fp8_kv_cache());
  EXPECT_EQ(quantization.scheme("model.1.attn.q"), kStatic);
  EXPECT_EQ(quantization.scheme("model.1.mlp.up"), kDynamic);
  EXPECT_EQ(quantization.scheme("model.2.mlp.up"), kStatic);
  EXPECT_FALSE(quantization.scheme("model.0.mlp.up").quantized());
  EXPECT_FALSE(quantization.scheme("lm_head").quantized());
  EXPECT_FALSE(read(only(group(R"("q")"))).scheme("model.q").quantized());
}

TEST_F(Quantized, OlderAndPartialDeclarationsLoad) {
  const std::string all = only(group(R"("Linear")"));
  EXPECT_EQ(read(all + R"(, "format": "naive-quantized", "quantization_status": "frozen")", "compression_config")
                .scheme("lm_head"),
            kStatic);
  EXPECT_EQ(read(all + R"(, "sparsity_config": {"format": "dense"}, "transform_config": {})").scheme("x"), kStatic);
  const Quantization cache_only = read(R"("format": "dense", "kv_cache_scheme": )" + kTensor);
  EXPECT_TRUE(cache_only.declares_fp8_kv_cache() && !cache_only.scheme("x").quantized());
  write_config(R"("quantization_config": null)");
  EXPECT_EQ(Quantization::read(folder_).method(), "");
  EXPECT_FALSE(Quantization::read(folder_).scheme("x").quantized());
}

TEST_F(Quantized, OtherSchemesAreRefusedByName) {
  const char* linear = R"("Linear")";
  const std::string all = only(group(linear));
  const std::pair<std::string, const char*> cases[] = {
      {only(group(linear, R"({"type": "float", "num_bits": 4})")), "it is float4"},
      {only(group(linear, kTensor, "{}")), "it is int8"},
      {only(group(linear, "null")), "weights = null is not supported"},
      {only(group(linear, R"({"type": "float", "strategy": "block", "block_structure": [64, 128]})")),
       "block_structure = [64,128] is not supported"},
      {only(group(linear, R"({"type": "float", "group_size": 128})")), "its scales are static group"},
      {only(group(linear, kTensor, kChannel)), "its scales are static channel"},
      {only(group(linear, kBlock, R"({"type": "float", "group_size": 32, "dynamic": true})")),
       "group_size = 32 is not supported"},
      {only(group(linear, R"({"type": "float", "symmetric": false})")), "symmetric = false is not supported"},
      {only(group(linear, kTensor, kTensor + R"(, "output_activations": {})")), "outputs cannot be quantized"},
      {only(group(R"("re:[")")), "targets[0] must be a valid regular expression"},
      {all + R"(, "format": "marlin-24")", R"(format = "marlin-24" is not supported)"},
      {all + R"(, "quantization_status": "calibration")", "must be saved compressed"},
      {R"("sparsity_config": {"format": "sparse-24-bitmask"})", R"("sparse-24-bitmask" is not supported)"},
      {R"("transform_config": {"config_groups": {}})", "must not be transformed"},
      {R"("kv_cache_scheme": )" + kToken, "its scales are dynamic token"},
  };
  for (const auto& test : cases) expect_error([&] { read(test.first); }, test.second);
}

TEST_F(Quantized, CompressedTensorsHasEveryScaling) {
  const auto scheme = [&](std::string_view weights, std::string_view input) {
    return read(only(group(R"("Linear")", weights, input))).scheme("x");
  };
  EXPECT_EQ(scheme(kBlock, kGroup), kBlocks);
  EXPECT_EQ(scheme(kChannel, "null"), (QuantScheme{Stored::fp8_channel, Input::none}));
  EXPECT_EQ(scheme(kChannel, R"({"type": "float", "dynamic": true})"), kDynamic);
  EXPECT_EQ(read(only(group(R"("LlamaAttention")", "null"))).scheme("x"), kWide);
  EXPECT_TRUE(read(R"("kv_cache_scheme": {"type": "float", "strategy": "attn_head"})").declares_fp8_kv_cache());
}

TEST_F(Quantized, Fp8HasThreeVariants) {
  const Quantization fixed = read_as("fp8", R"("activation_scheme": "static", "kv_cache_scheme": "static")");
  EXPECT_EQ(fixed.method(), "fp8");
  EXPECT_EQ(fixed.scheme("x"), kStatic);
  EXPECT_FALSE(fixed.declares_fp8_kv_cache());
  const std::string dynamic = R"("activation_scheme": "dynamic", )";
  EXPECT_EQ(read_as("fp8", dynamic + R"("weight_block_size": null)").scheme("x"),
            (QuantScheme{Stored::fp8_tensor, Input::dynamic_token}));
  EXPECT_EQ(read_as("fp8", dynamic + R"("fmt": "e4m3", "weight_block_size": [128, 128])").scheme("x"), kBlocks);
  expect_refusals("fp8", {{R"("fmt": "e4m3")", "activation_scheme must be static or dynamic, but is absent"},
                          {dynamic + R"("fmt": "e5m2")", R"(fmt = "e5m2" is not supported)"},
                          {dynamic + R"("weight_block_size": [1, 32])", "[1,32] is not supported"},
                          {dynamic + R"("weight_block_size": 128)", "blocks must be [128, 128]"},
                          {dynamic + R"("kv_cache_scheme": "dynamic")", R"("dynamic" is not supported)"}});
}

TEST_F(Quantized, Fp8IgnoresWholePartsOfNames) {
  for (const char* key : {"ignored_layers", "modules_to_not_convert"}) {
    const Quantization quantization = read_as(
        "fp8", fmt::format(R"("activation_scheme": "static", "{}": ["m.1", "m.2.gate", "o_proj", "*.3.up"])", key));
    for (const char* module : {"m.1.up", "m.2.gate", "m.5.o_proj", "m.3.up"}) {
      EXPECT_EQ(quantization.scheme(module), kWide) << module;
    }
    for (const char* module : {"m.10.up", "m.2.gate_proj", "m.13.up"}) {
      EXPECT_EQ(quantization.scheme(module), kStatic) << module;
    }
  }
}

TEST_F(Quantized, ModelOptReadsAlikeFromEitherFile) {
  const std::string list = R"(["lm_head", "m.1", "m.2.attn*", "o_proj"])";
  write_config();
  write("hf_quant_config.json", R"({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8",
      "kv_cache_quant_algo": "FP8", "exclude_modules": )" +
                                    list + "}}");
  const Quantization old = Quantization::read(folder_);
  const Quantization recent = read_as(
      "modelopt", R"("quant_algo": "FP8", "kv_cache_scheme": {"type": "float", "num_bits": 8}, "ignore": )" + list);
  for (const Quantization& quantization : {old, recent}) {
    EXPECT_EQ(quantization.method(), "modelopt");
    EXPECT_TRUE(quantization.declares_fp8_kv_cache());
    for (const char* module : {"lm_head", "m.1.up", "m.2.attn.q", "m.5.o_proj"}) {
      EXPECT_EQ(quantization.scheme(module), kWide) << module;
    }
    for (const char* module : {"m.10.up", "m.2.up"}) EXPECT_EQ(quantization.scheme(module), kStatic) << module;
  }
  write_config(R"("quantization_config": {"producer": {"name": "modelopt"}, "quant_algo": "FP8_PB_WO"})");
  EXPECT_EQ(Quantization::read(folder_).scheme("x"), (QuantScheme{Stored::fp8_block, Input::none}));
  EXPECT_FALSE(Quantization::read(folder_).declares_fp8_kv_cache());
}

TEST_F(Quantized, ModelOptMixesOnlyFp8) {
  const std::string mixed = R"("quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "FP8"}, )";
  const Quantization two = read_as("modelopt", mixed + R"("b": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}})");
  EXPECT_TRUE(two.scheme("a") == kStatic && two.scheme("b") == kDynamic && two.scheme("c") == kWide);
  EXPECT_EQ(read_as("modelopt", R"("quant_algo": null, "kv_cache_scheme": "FP8")").scheme("a"), kWide);
  expect_refusals("modelopt", {{mixed + R"("b": {"quant_algo": "NVFP4"}})", R"(b.quant_algo = "NVFP4" is not)"},
                               {R"("quant_algo": "W4A16_AWQ")", R"("W4A16_AWQ" is not supported)"},
                               {R"("ignore": [])", "quant_algo must be a string, but is absent"},
                               {R"("quant_algo": "FP8_PB_WO", "group_size": 64)", "group_size = 64 is not"},
                               {R"("quant_algo": "FP8", "kv_cache_scheme": "NVFP4")", R"("NVFP4" is not supported)"}});
}

std::string quark_tensor(std::string_view scheme, bool dynamic = false, std::string_view more = {}) {
  return fmt::format(R"({{"dtype": "fp8_e4m3", "qscheme": "per_{}", "is_dynamic": {}{}}})", scheme, dynamic, more);
}

std::string quark_layer(const std::string& weight = quark_tensor("tensor"),
                        const std::string& input = quark_tensor("tensor"), std::string_view output = "null") {
  return fmt::format(R"({{"weight": {}, "input_tensors": {}, "output_tensors": {}}})", weight, input, output);
}

TEST_F(Quantized, QuarkPrefersALayerToATypeToTheWhole) {
  const std::string tensor = quark_tensor("tensor");
  const std::string blocks = quark_layer(quark_tensor("block", false, R"(, "block_size": [128, 128])"),
                                         quark_tensor("group", true, R"(, "group_size": 128)"));
  const std::string members = fmt::format(
      R"("exclude": ["*.0.*", "re:.*down"], "global_quant_config": {}, "layer_quant_config": {{"*k_proj": {}}})",
      blocks, quark_layer(tensor, tensor, tensor));
  const Quantization quantization = read_as("quark", members);
  EXPECT_EQ(quantization.method(), "quark");
  EXPECT_EQ(quantization.scheme("m.1.k_proj"), kStatic);
  EXPECT_EQ(quantization.scheme("m.1.up"), kBlocks);
  EXPECT_TRUE(quantization.scheme("m.0.k_proj") == kWide && quantization.scheme("m.1.down") == kWide);
  const Quantization typed = read_as(
      "quark",
      fmt::format(R"({}, "layer_type_quant_config": {{"Linear": {}}})", members,
                  quark_layer(quark_tensor("channel", false, R"(, "ch_axis": 0)"), quark_tensor("channel", true))));
  EXPECT_TRUE(typed.scheme("m.1.k_proj") == kStatic && typed.scheme("m.1.up") == kDynamic);
}

TEST_F(Quantized, QuarksOtherSchemesAreRefusedByName) {
  const std::string tensor = quark_tensor("tensor");
  const auto global = [](const std::string& layer) { return R"("global_quant_config": )" + layer; };
  expect_refusals(
      "quark",
      {{R"("exclude": [])", "global_quant_config must be an object"},
       {global(quark_layer(R"({"dtype": "fp4"})")), R"(dtype = "fp4" is not supported)"},
       {global(quark_layer("[" + tensor + "]")), "in one stage"},
       {global(quark_layer(quark_tensor("group"))), "its scales are static per_group"},
       {global(quark_layer(quark_tensor("channel", false, R"(, "ch_axis": -1)"))), "ch_axis = -1 is not supported"},
       {global(quark_layer(tensor, quark_tensor("channel"))), "its scales are static per_channel"},
       {global(quark_layer("null")), "FP8 inputs need FP8 weights"},
       {global(quark_layer(tensor, tensor, tensor)), "only the outputs of q_proj"},
       {global(quark_layer()) + R"(, "export": {"weight_format": "fake_quantized"})", R"("fake_quantized" is not)"},
       {global(quark_layer()) + R"(, "algo_config": [{"name": "rotation", "r4": true}])", "r4 = true is not"}});
}

TEST_F(Quantized, TheFlagMustNameTheMethod) {
  const Quantization stored = read_as("modelopt", R"("quant_algo": "FP8")");
  EXPECT_TRUE(stored.agrees_with("") && stored.agrees_with("modelopt"));
  EXPECT_FALSE(stored.agrees_with("fp8") || stored.agrees_with("quark"));
  EXPECT_TRUE(Quantization().agrees_with("") && Quantization().agrees_with("fp8"));
  EXPECT_FALSE(Quantization().agrees_with("compressed-tensors"));
}

TEST_F(Quantized, OtherMethodsAreRefusedByName) {
  for (const char* method : {"bitsandbytes", "fbgemm_fp8"}) {
    expect_refusals(method, {{R"("bits": 4)", fmt::format(R"(quant_method = "{}" is not supported)", method)}});
  }
  const auto read_folder = [&] { Quantization::read(folder_); };
  write_config(R"("quantization_config": {"bits": 4})");
  expect_error(read_folder, R"(quantization_config = {"bits":4} is not supported)");
}

}  // namespace
}  // namespace quire
