#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "text/parsers/format.h"
#include "text/parsers/json_scanner.h"

// The readers that several formats share.
namespace quire::parsers {

// A reader that can be an item of a CallList.
class ListItem : public CallReader {
 public:
  virtual bool complete() const = 0;
};

// {"name": ..., "arguments": {...}}, in either order, with `parameters` as another word for `arguments`. Other members
// are skipped. The call is announced once it has a name and its arguments have begun.
class JsonCall final : public ListItem {
 public:
  enum class Rule : uint8_t {
    optional_arguments,
    needs_arguments,
    unmarked,  // the same, and since it may be an answer in JSON, a foreign first key gives it up at once
  };

  JsonCall(CallSink& sink, Rule rule) : sink_(sink), rule_(rule) {}

  bool put(char byte) override;
  bool complete() const override { return state_ == State::closed; }

 private:
  enum class State : uint8_t { start, before_key, key, colon, before_value, value, after_value, closed };

  bool follow(char byte);
  bool end_key();
  bool end_value();
  bool close();
  bool in_arguments() const { return !has_arguments_ && (key_ == "arguments" || key_ == "parameters"); }
  void report();
  void begin(State state);

  CallSink& sink_;
  Rule rule_;
  State state_ = State::start;
  JsonScanner scanner_;
  std::string token_;  // the key or value being read, unless it is streamed
  std::optional<std::string> key_;
  std::string name_;
  std::string arguments_;  // not yet reported
  bool streaming_ = false, has_arguments_ = false, announced_ = false;
};

// [CALL, ...]
class CallList final : public CallReader {
 public:
  using MakeItem = std::unique_ptr<ListItem> (*)(CallSink& sink, char first);
  static std::unique_ptr<ListItem> json_item(CallSink& sink, char first);

  explicit CallList(CallSink& sink, MakeItem make = json_item) : sink_(sink), make_(make) {}

  bool put(char byte) override;

 private:
  enum class State : uint8_t { start, before_item, item, after_item, closed };

  CallSink& sink_;
  MakeItem make_;
  State state_ = State::start;
  std::unique_ptr<ListItem> item_;
};

}  // namespace quire::parsers
