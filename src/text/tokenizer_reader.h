#pragma once

#include <nlohmann/json.hpp>

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "text/bpe.h"

namespace quire::text {

// Handles the events of nlohmann's parser. It builds the usual tree, except that the vocabulary and the merges go
// straight into a BpeSpec: making and freeing a million nodes for them would take most of the loading time.
class TokenizerReader {
 public:
  using Json = nlohmann::json;

  // vocab.json is a vocabulary and nothing else.
  enum class File { tokenizer, vocabulary };

  TokenizerReader(File file, Json& root, BpeSpec& model) : file_(file), root_(root), model_(model) {}

  bool null() { return scalar(nullptr); }
  bool boolean(bool value) { return scalar(value); }
  bool number_integer(int64_t value) { return scalar(value); }
  bool number_float(double value, const std::string&) { return scalar(value); }
  bool binary(Json::binary_t&) { return false; }

  bool number_unsigned(uint64_t value) {
    if (place_ != Place::vocabulary) return scalar(value);
    if (value >= kMostTokens) fail("the token id {} is too large", value);
    model_.ids.push_back(static_cast<int32_t>(value));
    return true;
  }

  bool string(std::string& value) {
    if (place_ == Place::merge_pair) {
      model_.merges.push_back(value);
    } else if (place_ != Place::merges) {
      scalar(value);
    } else if (!value.starts_with("#version")) {
      if (std::ranges::count(value, ' ') != 1) fail("the merge {:?} is not two tokens", value);
      const size_t space = value.find(' ');
      model_.merges.push_back(std::string_view(value).substr(0, space));
      model_.merges.push_back(std::string_view(value).substr(space + 1));
    }
    return true;
  }

  bool key(std::string& name) {
    if (place_ == Place::vocabulary) {
      model_.tokens.push_back(name);
    } else {
      key_ = name;
    }
    return true;
  }

  bool start_object(size_t) {
    const bool is_vocabulary = file_ == File::vocabulary ? open_.empty() : in_model_at("vocab");
    open(Json::object());
    if (is_vocabulary) place_ = Place::vocabulary;
    return true;
  }

  bool start_array(size_t) {
    if (place_ == Place::merges) {
      place_ = Place::merge_pair;
      pair_start_ = model_.merges.size();
      return true;
    }
    const bool is_merges = in_model_at("merges");
    open(Json::array());
    if (is_merges) place_ = Place::merges;
    return true;
  }

  bool end_object() {
    place_ = Place::tree;
    open_.pop_back();
    return true;
  }

  bool end_array() {
    if (place_ != Place::merge_pair) return end_object();
    if (model_.merges.size() != pair_start_ + 2) fail("merge {} is not two tokens", pair_start_ / 2);
    place_ = Place::merges;
    return true;
  }

  bool parse_error(size_t, const std::string&, const Json::exception& error) {
    fail("{} is not valid JSON: {}", file_ == File::vocabulary ? "vocab.json" : "tokenizer.json", error.what());
  }

 private:
  enum class Place { tree, vocabulary, merges, merge_pair };
  static constexpr uint64_t kMostTokens = 1 << 24;  // tables are indexed by id
  static constexpr size_t kMostDepth = 64;          // sequences are read by recursion

  bool in_model_at(std::string_view key) const {
    return open_.size() == 2 && key_ == key && root_.contains("model") && open_[1] == &root_.at("model");
  }

  Json& insert(Json value) {
    if (place_ == Place::vocabulary) fail("the vocabulary holds {}, which is not a token id", value.dump());
    if (place_ != Place::tree) fail("the merges hold {}, which is not a token", value.dump());
    if (open_.empty()) return root_ = std::move(value);
    Json& parent = *open_.back();
    return parent.is_array() ? parent.emplace_back(std::move(value)) : parent[key_] = std::move(value);
  }

  bool scalar(Json value) {
    insert(std::move(value));
    return true;
  }

  void open(Json container) {
    if (open_.size() == kMostDepth) fail("it is nested more than {} deep", kMostDepth);
    open_.push_back(&insert(std::move(container)));
  }

  File file_;
  Json& root_;
  BpeSpec& model_;
  std::vector<Json*> open_;  // the containers that are being filled, outermost first
  std::string key_;
  Place place_ = Place::tree;
  size_t pair_start_ = 0;
};

}  // namespace quire::text
