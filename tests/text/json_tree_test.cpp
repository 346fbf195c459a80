#include "text/json_tree.h"

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include <array>
#include <random>

#include "base/error.h"

namespace quire {
namespace {

using Json = nlohmann::ordered_json;

// Lists of numbers have a path of their own.
TEST(JsonTree, AcceptsAndRefusesListsAsTheLibraryDoes) {
  constexpr std::array kItems{
      "0",  "7",    "128000", "4294967295", "4294967296", "-1",        "1.5",           "2e3",
      "01", "00",   "",       "3 ",         "\n4",        "[1, 2, 3]", "[5,]",          R"("[1,2]")",
      "+1", "null", "1 2",    "[[8,9],6]",  "12",         "345",       R"({"a":[1,2]})"};
  std::mt19937 random;
  int accepted = 0;
  for (int round = 0; round < 5000; ++round) {
    std::string text = "[";
    for (int item = 0; item <= round % 5; ++item) {
      if (item > 0) text += random() % 2 == 0 ? "," : ",  ";
      text += kItems.at(random() % kItems.size());
    }
    if (round % 11 != 0) text += ']';

    std::string expected;
    try {
      expected = Json::parse(text).dump();
      ++accepted;
    } catch (const Json::exception& error) {
      const std::string message = error.what();
      expected = "It is not valid JSON:" + message.substr(message.find(' '));
    }
    try {
      ASSERT_EQ(parse_json_tree(text, "It", 8).dump(), expected) << text;
    } catch (const RequestError& error) {
      ASSERT_EQ(error.what(), expected) << text;
    }
  }
  EXPECT_GT(accepted, 1000);
  EXPECT_LT(accepted, 4000);
  EXPECT_TRUE(parse_json_tree("[1,2]", "It", 8)[0].is_number_unsigned());
}

}  // namespace
}  // namespace quire
