#include <limits>

#include "checkpoint/checkpoint.h"
#include "checkpoint/folder.h"

namespace quire {
namespace {

using Names = std::vector<std::string>;
using Floats = std::vector<float>;

Floats floats(const Tensor& tensor) {
  Floats values(tensor.count());
  to_floats(tensor.data, tensor.dtype, values);
  return values;
}

class Weights : public FolderTest {
 protected:
  Weights() { write_config(); }

  Checkpoint with(const std::vector<FloatTensor>& tensors) const {
    write_tensors("model.safetensors", tensors);
    return Checkpoint(folder_);
  }

  void write_shards(std::string_view map = R"("a": "1.safetensors", "b": "2.safetensors")") const {
    write_tensors("1.safetensors", {{"a", {1}, {1}}, {"b", {1}, {-1}}, {"unlisted", {1}, {-1}}});
    write_tensors("2.safetensors", {{"a", {1}, {-1}}, {"b", {1}, {2}}});
    write("model.safetensors.index.json", fmt::format(R"({{"weight_map": {{{}}}}})", map));
  }

  void expect_refusal(std::string_view part) const {
    expect_error([&] { const Checkpoint checkpoint(folder_); }, part);
  }
};

TEST_F(Weights, EveryRankIsAMatrix) {
  const Floats six{1, 2, 3, 4, 5, 6};
  const Checkpoint checkpoint =
      with({{"scalar", {}, {7}}, {"vector", {6}, six}, {"cube", {3, 1, 2}, six}, {"empty", {0, 4}, {}}});
  EXPECT_EQ(checkpoint.names(), (Names{"cube", "empty", "scalar", "vector"}));
  const auto size = [&](const char* name) { return Shape{checkpoint.find(name).rows, checkpoint.find(name).cols}; };
  EXPECT_EQ(size("scalar"), (Shape{1, 1}));
  EXPECT_EQ(size("vector"), (Shape{1, 6}));
  EXPECT_EQ(size("cube"), (Shape{3, 2}));
  EXPECT_EQ(size("empty"), (Shape{0, 4}));
  EXPECT_EQ(floats(checkpoint.get("cube", {3, 1, 2})), six);
  EXPECT_TRUE(checkpoint.find("empty"));
  EXPECT_FALSE(checkpoint.find("other"));
  expect_error([&] { checkpoint.get("other", {1}); }, "has no tensor other");
  expect_error([&] { checkpoint.get("vector", {2, 3}); }, "vector has the shape [6], but config.json implies [2, 3]");
}

TEST_F(Weights, DataMayHaveAnyAlignment) {
  std::string header = R"({"a": {"dtype": "BF16", "shape": [1], "data_offsets": [0, 2]}})";
  for (int padding = 0; padding < 8; ++padding, header += ' ') {
    write_raw("model.safetensors", header, "\xc0\x3f");
    EXPECT_EQ(floats(Checkpoint(folder_).get("a", {1})), Floats{1.5});
  }
}

TEST_F(Weights, AMalformedFileIsRefused) {
  const auto entry = [](const char* name, const char* shape, const char* offsets, const char* dtype = "U8") {
    return fmt::format(R"("{}": {{"dtype": "{}", "shape": {}, "data_offsets": {}}})", name, dtype, shape, offsets);
  };
  const std::string whole = entry("a", "[4]", "[0, 4]");
  const std::pair<std::string, const char*> cases[] = {
      {whole + "," + whole, "has the key a twice"},
      {whole + "," + entry("b", "[2]", "[2, 4]"), "b overlaps"},
      {whole + "," + entry("b", "[0]", "[2, 2]"), "b overlaps"},
      {whole + R"(, "__metadata__": {"step": 1})", "__metadata__.step must be a string"},
      {whole + ",", "not valid JSON"},
      {whole + "}" + '\0', "not valid JSON"},
      {entry("\xff", "[4]", "[0, 4]"), "not valid JSON"},
      {entry("a", "[2]", "[2, 4]"), "gap of 2 bytes before a"},
      {entry("a", "[2]", "[0, 2]"), "2 bytes after its last tensor"},
      {entry("a", "[8]", "[0, 8]"), "is cut short"},
      {entry("a", "[3]", "[0, 4]"), "a has 4 bytes, but its type and shape [3] need 3"},
      {entry("a", "[4]", "[4, 0]"), "a.data_offsets[1] must be"},
      {entry("a", "[4]", "[0]"), "a list of two offsets"},
      {entry("a", "[4]", "[0, 18446744073709551615]"), "a.data_offsets[1] must be"},
      {entry("a", "[-4]", "[0, 4]"), "a.shape[0] must be"},
      {entry("a", "null", "[0, 4]", "F32"), "a.shape must be a list"},
      {entry("a", "[4611686018427387905, 4]", "[0, 4]"), "small enough"},
      {entry("a", "[4611686018427387905, 4, 0]", "[0, 0]"), "small enough"},
      {entry("a", "[9]", "[0, 4]", "F4"), "a whole number of bytes"},
      {entry("a", "[4]", "[0, 4]", "Q8"), "must be a safetensors type, but is \"Q8\""},
      {R"("a": 1)", "a must be an object"},
      {R"("a": )" + std::string(100000, '['), "levels deep"},
  };
  for (const auto& [members, message] : cases) {
    write_raw("model.safetensors", "{" + members + "}", "1234");
    expect_refusal(message);
  }
  write_raw("model.safetensors", " {}", "");
  expect_refusal("does not start with {");
  write("model.safetensors", "<html>Not found</html>");
  expect_refusal("not a safetensors file");
  write("model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
  expect_refusal("git lfs pull");
}

TEST_F(Weights, M2_TheIndexDecidesFileByTensor) {
  write_shards();
  write_tensors("model.safetensors", {{"a", {1}, {-1}}, {"stray", {1}, {-1}}});
  write("consolidated.safetensors", "never opened");
  const Checkpoint checkpoint(folder_);
  EXPECT_EQ(checkpoint.names(), (Names{"a", "b"}));
  EXPECT_EQ(floats(checkpoint.find("a")), Floats{1});
  EXPECT_EQ(floats(checkpoint.find("b")), Floats{2});
}

TEST_F(Weights, M2_WithoutAnIndexStrayFilesAreIgnored) {
  write_tensors("old.safetensors", {{"a", {1}, {-1}}});
  EXPECT_EQ(floats(with({{"a", {1}, {1}}}).find("a")), Floats{1});
}

TEST_F(Weights, M2_AShardThatIsMissingOrShortIsRefused) {
  write_shards();
  const auto shard = folder_ / "2.safetensors";
  for (auto size = std::filesystem::file_size(shard); size-- > 0;) {
    std::filesystem::resize_file(shard, size);
    expect_refusal("2.safetensors is cut short");
  }
  std::filesystem::remove(shard);
  expect_refusal("2.safetensors is missing");
}

TEST_F(Weights, M2_AWrongIndexIsRefused) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("unlisted": "2.safetensors")", "2.safetensors lacks unlisted"},
      {R"("a": "1.safetensors", "a": "2.safetensors")", "has the key a twice"},
      {R"("a": "../1.safetensors")", "inside the model's folder"},
      {R"("a": "/1.safetensors")", "inside the model's folder"},
      {R"("a": 1)", "weight_map.a must be a string"},
      {"", "weight_map must be"},
  };
  for (const auto& [map, message] : cases) {
    write_shards(map);
    expect_refusal(message);
  }
}

TEST_F(Weights, OtherFormatsAreRefusedByName) {
  const std::pair<const char*, const char*> cases[] = {
      {"README.md", "has no model.safetensors"},
      {"pytorch_model-00001-of-00002.bin", "needs pytorch_model.bin.index.json"},
      {"consolidated.00.pth", "consolidated.00.pth is not supported"},
      {"q4.gguf", "q4.gguf is GGUF"},
      {"adapter_model.safetensors", "LoRA adapter"},
      {"consolidated.safetensors", "Mistral's own format"},
      {"model-00001-of-00002.safetensors", "needs model.safetensors.index.json"},
  };
  for (const auto& [file, message] : cases) {
    write(file, "");
    expect_refusal(message);
    std::filesystem::remove(folder_ / file);
  }
  EXPECT_TRUE(Checkpoint(folder_, {.weights = false}).names().empty());
  std::filesystem::rename(folder_ / "config.json", folder_ / "q4.gguf");
  expect_refusal("has no config.json; its q4.gguf is GGUF");
}

TEST_F(Weights, ScalesHaveSeveralShapes) {
  const Checkpoint checkpoint = with({{"scalar", {}, {2}},
                                      {"one", {1}, {3}},
                                      {"column", {2, 1}, {4, 5}},
                                      {"vector", {2}, {6, 7}},
                                      {"spaced", {1, 1, 2, 1}, {8, 9}},
                                      {"blocks", {1, 2}, {8, 9}}});
  EXPECT_EQ(read_scales(checkpoint, "scalar"), Floats{2});
  EXPECT_EQ(read_scales(checkpoint, "one"), Floats{3});
  EXPECT_EQ(read_scales(checkpoint, "column", 2), (Floats{4, 5}));
  EXPECT_EQ(read_scales(checkpoint, "vector", 2), (Floats{6, 7}));
  EXPECT_EQ(read_scales(checkpoint, "blocks", 1, 2), (Floats{8, 9}));
  EXPECT_EQ(read_scales(checkpoint, "spaced", 1, 2), (Floats{8, 9}));
  expect_error([&] { read_scales(checkpoint, "blocks", 2); }, "blocks has the shape [1, 2]");
  expect_error([&] { read_scales(checkpoint, "scalar", 2); }, "scalar has the shape []");
  expect_error([&] { read_scales(checkpoint, "column"); }, "column has the shape [2, 1]");
}

TEST_F(Weights, F7_AScaleMustBeFiniteAndPositive) {
  using Limits = std::numeric_limits<float>;
  for (const float bad : {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity(), 0.0F, -1.0F, 1e-42F}) {
    const Checkpoint checkpoint = with({{"w", {2, 1}, {1, bad}}, {"x.k_scale", {}, {1}}, {"x.v_scale", {}, {bad}}});
    expect_error([&] { read_scales(checkpoint, "w", 2); }, "the scale w holds");
    expect_error([&] { read_kv_scales(checkpoint, "x"); }, "the scale x.v_scale holds");
  }
  write_raw("model.safetensors", R"({"w": {"dtype": "I32", "shape": [], "data_offsets": [0, 4]}})", "1234");
  expect_error([&] { read_scales(Checkpoint(folder_), "w"); }, "the scale w has the type int32");
}

TEST_F(Weights, F3_CacheScalesSayWhereTheyCameFrom) {
  const Checkpoint checkpoint = with({{"both.k_scale", {1}, {2}},
                                      {"both.v_scale", {}, {3}},
                                      {"old.kv_scale", {}, {4}},
                                      {"lone.v_scale", {}, {5}},
                                      {"quark.k_proj.output_scale", {}, {6}},
                                      {"quark.v_proj.output_scale", {}, {7}}});
  const auto describe = [&](const char* attention) {
    const KvScales scales = read_kv_scales(checkpoint, attention);
    return fmt::format("{} {} '{}' {}", scales.k, scales.v, scales.source, fmt::join(scales.tensors, ","));
  };
  EXPECT_EQ(describe("both"), "2 3 'k_scale and v_scale' both.k_scale,both.v_scale");
  EXPECT_EQ(describe("old"), "4 4 'kv_scale' old.kv_scale");
  EXPECT_EQ(describe("lone"), "5 5 'v_scale' lone.v_scale");
  EXPECT_TRUE(describe("quark").starts_with("6 7 'k_proj.output_scale and v_proj.output_scale'"));
  EXPECT_EQ(describe("none"), "1 1 '' ");
}

TEST_F(Weights, F3_EverySpellingOfAttentionsScalesIsRead) {
  const Names spellings[] = {
      {"a.k_scale", "a.v_scale", "a.q_scale", "a.prob_scale"},
      {"a.k_proj.output_scale", "a.v_proj.output_scale", "a.q_proj.output_scale", "a.prob_output_scale"},
      {"a.k_proj.k_scale", "a.v_proj.v_scale", "a.q_proj.q_scale", "a.prob_scale"},
      {"a.qkv_proj.k_scale", "a.qkv_proj.v_scale", "a.qkv_proj.q_scale", "a.prob_scale"},
      {"a.k_cache.scale", "a.v_cache.scale", "a.q.scale", "a.prob_scale"},
      {"a.attn.k_scale", "a.attn.v_scale", "a.attn.q_scale", "a.attn.prob_scale"},
  };
  for (const Names& names : spellings) {
    std::vector<FloatTensor> tensors{
        {names[0], {}, {2}}, {names[1], {1}, {3}}, {names[2], {}, {4}}, {names[3], {}, {5}}};
    const KvScales scales = read_kv_scales(with(tensors), "a");
    EXPECT_TRUE(scales.k == 2 && scales.v == 3 && scales.q == 4) << names[0];
    EXPECT_EQ(scales.tensors, names);
    tensors.back().values = {0};
    expect_error([&] { read_kv_scales(with(tensors), "a"); }, names[3] + " holds 0");
  }
  expect_error([&] { read_kv_scales(with({{"a.k_scale", {}, {2}}, {"a.attn.k_scale", {}, {3}}}), "a"); },
               "a.k_scale is 2, but a.attn.k_scale is 3");
}

TEST_F(Weights, TheLargestOfTheHeadsScalesIsTaken) {
  write_config(R"("num_attention_heads": 4, "num_key_value_heads": 2)");
  const KvScales scales = read_kv_scales(
      with(
          {{"a.k_scale", {2, 1, 1}, {2, 3}}, {"a.v_scale", {2, 1, 1}, {5, 4}}, {"a.q_scale", {4, 1, 1}, {1, 7, 6, 1}}}),
      "a");
  EXPECT_TRUE(scales.k == 3 && scales.v == 5 && scales.q == 7);
  expect_error([&] { read_kv_scales(with({{"a.k_scale", {3}, {1, 2, 3}}}), "a"); }, "a.k_scale has the shape [3]");
}

}  // namespace
}  // namespace quire
