#include "checkpoint/folder.h"
#include "checkpoint/quantization.h"

namespace quire {
namespace {

using Integers = QuantScheme::Integers;
using Input = QuantScheme::Input;
using enum Integers::Layout;

class IntegerDialects : public FolderTest {
 protected:
  Quantization read(std::string_view method, std::string_view members) const {
    write_config(fmt::format(R"("quantization_config": {{"quant_method": "{}", {}}})", method, members));
    return Quantization::read(folder_);
  }

  QuantScheme compressed(std::string_view weights, std::string_view input = "null",
                         std::string_view format = "pack-quantized") const {
    const std::string members = fmt::format(
        R"("format": "{}", "config_groups": {{"g": {{"targets": ["Linear"], "weights": {}, "input_activations": {}}}}})",
        format, weights, input);
    return read("compressed-tensors", members).scheme("x");
  }

  void expect_refusals(std::string_view method, const std::vector<std::pair<std::string, std::string>>& cases) const {
    for (const auto& test : cases) expect_error([&] { read(method, test.first); }, test.second);
  }
};

TEST_F(IntegerDialects, GptqHasOldAndNewSpellings) {
  const Quantization plain = read("gptq", R"("bits": 4)");
  EXPECT_EQ(plain.method(), "gptq");
  EXPECT_EQ(plain.scheme("x").integers, (Integers{gptq_v1, 4, 128}));
  EXPECT_FALSE(plain.scheme("lm_head").quantized());
  const Quantization full = read(
      "gptq", R"("bits": 8, "group_size": 32, "sym": false, "desc_act": true, "format": "gptq_v2", "lm_head": true)");
  EXPECT_EQ(full.scheme("lm_head").integers, (Integers{gptq, 8, 32, false, true}));
  write_config();
  write("quantize_config.json", R"({"w_bit": 4, "q_group_size": -1})");
  EXPECT_EQ(Quantization::read(folder_).scheme("x").integers, (Integers{gptq_v1, 4, 0}));
}

TEST_F(IntegerDialects, GptqRulesExcludeAndOverride) {
  const Quantization rules = read("gptq", R"("bits": 4, "modules_in_block_to_quantize": [["mlp.up"], ["mlp.down"]],
      "dynamic": {"+:.*down": {"bits": 8, "group_size": 64, "sym": false}, "-:m\\.0\\.": {}})");
  EXPECT_EQ(rules.scheme("m.1.mlp.up").integers, (Integers{gptq_v1, 4, 128}));
  EXPECT_EQ(rules.scheme("m.1.mlp.down").integers, (Integers{gptq_v1, 8, 64, false}));
  EXPECT_FALSE(rules.scheme("m.0.mlp.down").quantized() || rules.scheme("m.1.attn.q").quantized());
}

TEST_F(IntegerDialects, AwqLeavesOutWholePartsOfNames) {
  const Quantization stored =
      read("awq", R"("w_bit": 4, "q_group_size": 64, "version": "GEMM", "modules_to_not_convert": ["gate"])");
  EXPECT_EQ(stored.scheme("m.gate_proj").integers, (Integers{awq, 4, 64, false}));
  EXPECT_FALSE(stored.scheme("m.gate").quantized() || stored.scheme("lm_head").quantized());
  EXPECT_TRUE(stored.agrees_with("awq") && !stored.agrees_with("gptq"));
}

TEST_F(IntegerDialects, OtherSizesAndLayoutsAreRefusedByName) {
  expect_refusals("gptq", {{R"("bits": 3)", "bits = 3 is not supported: integer weights must have 4 or 8 bits"},
                           {R"("sym": true)", "bits must be a whole number"},
                           {R"("bits": 4, "group_size": 16)", "group_size = 16 is not supported: it must be 32, 64"},
                           {R"("bits": 4, "group_size": 0)", "group_size = 0 is not supported"},
                           {R"("bits": 4, "checkpoint_format": "marlin")", R"("marlin" is not supported)"},
                           {R"("bits": 4, "is_marlin_format": true)", "Marlin's layout"},
                           {R"("bits": 4, "pack_dtype": "int16")", "packed in int32"},
                           {R"("bits": 4, "rotation": "hadamard")", "cannot be rotated"},
                           {R"("bits": 4, "dynamic": {"x": {"bits": 2}})", "dynamic.x.bits = 2 is not supported"},
                           {R"("bits": 4, "dynamic": {"-:[": {}})", "a valid regular expression"}});
  expect_refusals("awq", {{R"("bits": 8)", "AWQ weights must have 4 bits"},
                          {R"("bits": 4, "version": "gemv")", R"(version = "gemv" is not supported)"},
                          {R"("bits": 4, "version": "marlin")", R"(version = "marlin" is not supported)"},
                          {R"("bits": 4, "backend": "llm-awq")", R"("llm-awq" is not supported)"}});
}

TEST_F(IntegerDialects, CompressedTensorsHasWeightsAloneAndW8a8) {
  EXPECT_EQ(compressed(R"({"num_bits": 4, "group_size": 32, "symmetric": false, "actorder": "group"})").integers,
            (Integers{rows, 4, 32, false, true}));
  EXPECT_EQ(compressed(R"({"strategy": "channel", "actorder": "weight"})").integers, (Integers{rows, 8, 0}));
  EXPECT_EQ(compressed("{}", R"({"symmetric": false})", "int-quantized"),
            (QuantScheme{QuantScheme::Weights::integer, Input::static_tensor, {bytes, 8, 0, true, false, false}}));
  EXPECT_EQ(compressed("{}", R"({"strategy": "token", "dynamic": true})", "int-quantized").input, Input::dynamic_token);

  expect_error([&] { compressed(R"({"num_bits": 2})"); }, "num_bits = 2 is not supported");
  expect_error([&] { compressed(R"({"group_size": 16})"); }, "group_size = 16 is not supported");
  expect_error([&] { compressed(R"({"strategy": "block"})"); }, "its scales are static block");
  expect_error([&] { compressed("{}", "null", "marlin-24"); }, R"("marlin-24" is not supported)");
  expect_error([&] { compressed(R"({"num_bits": 4})", "null", "int-quantized"); }, "must be pack-quantized");
  expect_error([&] { compressed(R"({"num_bits": 4})", "{}"); }, "it is int8 with int4 weights");
  expect_error([&] { compressed("{}", R"({"type": "float"})"); }, "it is float8 with int8 weights");
  expect_error([&] { compressed("{}", R"({"group_size": 128, "dynamic": true})"); }, "its scales are dynamic group");
}

}  // namespace
}  // namespace quire
