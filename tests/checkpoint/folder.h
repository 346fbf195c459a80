#pragma once

#include <fmt/ranges.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/function_ref.h"
#include "checkpoint/safetensors.h"

namespace quire {

struct FloatTensor {
  std::string name;
  Shape shape;
  std::vector<float> values;
};

// Gives each test an empty model folder.
class FolderTest : public testing::Test {
 protected:
  FolderTest() {
    std::string name = testing::TempDir() + "quire-XXXXXX";
    QUIRE_CHECK(mkdtemp(name.data()) != nullptr);
    folder_ = name;
  }
  ~FolderTest() override { std::filesystem::remove_all(folder_); }

  void write(const std::string& name, std::string_view text) const { std::ofstream(folder_ / name) << text; }

  // `members` is the inside of a JSON object.
  void write_config(std::string_view members = {}, std::string_view model_type = "llama") const {
    write("config.json",
          fmt::format(R"({{"model_type": "{}"{}{}}})", model_type, members.empty() ? "" : ", ", members));
  }

  void write_raw(const std::string& name, const std::string& header, const std::string& data) const {
    const uint64_t length = header.size();
    write(name, std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data);
  }

  void write_tensors(const std::string& name, const std::vector<FloatTensor>& tensors) const {
    std::vector<std::string> entries;
    std::string data;
    for (const auto& [tensor, shape, values] : tensors) {
      const size_t begin = data.size();
      data.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
      entries.push_back(fmt::format(R"("{}": {{"dtype": "F32", "shape": {}, "data_offsets": [{}, {}]}})", tensor, shape,
                                    begin, data.size()));
    }
    write_raw(name, fmt::format("{{{}}}", fmt::join(entries, ",")), data);
  }

  static void expect_error(FunctionRef<void()> action, std::string_view part) {
    try {
      action();
      ADD_FAILURE() << "no error with: " << part;
    } catch (const Error& error) {
      EXPECT_NE(std::string_view(error.what()).find(part), std::string::npos) << error.what() << "\nlacks: " << part;
    }
  }

  std::filesystem::path folder_;
};

}  // namespace quire
