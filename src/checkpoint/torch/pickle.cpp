#include "checkpoint/torch/pickle.h"

#include <algorithm>
#include <utility>

#include "checkpoint/torch/cursor.h"

namespace quire::checkpoint {
namespace {

using Value = Pickle::Value;
using Kind = Value::Kind;

constexpr size_t kMostOpcodes = 1 << 22;  // a tensor takes about 35
constexpr size_t kMostDepth = 32;
constexpr size_t kMostText = 1024;
constexpr size_t kMostArguments = 8;
constexpr std::string_view kOrderedDict = "collections.OrderedDict";

enum Opcode : uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kBinPersId = 'Q',
  kReduce = 'R',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kAppends = 'e',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProto = 0x80,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8A,
};

[[noreturn]] void refuse_opcode(uint8_t opcode) {
  // The rest of protocol 2, as pickletools names them.
  constexpr std::pair<uint8_t, std::string_view> kNames[] = {
      {'0', "POP"},
      {'1', "POP_MARK"},
      {'2', "DUP"},
      {'F', "FLOAT"},
      {'G', "BINFLOAT"},
      {'I', "INT"},
      {'L', "LONG"},
      {'P', "PERSID"},
      {'S', "STRING"},
      {'T', "BINSTRING"},
      {'U', "SHORT_BINSTRING"},
      {'V', "UNICODE"},
      {'d', "DICT"},
      {'g', "GET"},
      {'i', "INST"},
      {'l', "LIST"},
      {'o', "OBJ"},
      {'p', "PUT"},
      {0x81, "NEWOBJ"},
      {0x82, "EXT1"},
      {0x83, "EXT2"},
      {0x84, "EXT4"},
      {0x8B, "LONG4"},
  };
  for (const auto& [code, name] : kNames) {
    if (code == opcode) fail("its pickle has the opcode {}, which is refused: Quire reads only tensors", name);
  }
  fail("its pickle has the opcode {:#04x}, which is not in protocol 2", opcode);
}

class Machine {
 public:
  Machine(Cursor& input, std::deque<Value>& values, FunctionRef<bool(std::string_view)> is_allowed)
      : input_(input), values_(values), is_allowed_(is_allowed) {}

  const Value* run() {
    if (input_.read<uint8_t>() != kProto) fail("it lacks a pickle of protocol 2 where torch.save writes one");
    if (const int protocol = input_.read<uint8_t>(); protocol != 2) {
      fail("its pickle has protocol {}; only 2, the default of torch.save, is supported", protocol);
    }
    for (uint8_t opcode; (opcode = input_.read<uint8_t>()) != kStop;) {
      if (++opcodes_ > kMostOpcodes) fail("its pickle has more than {} opcodes", kMostOpcodes);
      step(opcode);
    }
    if (stack_.size() != 1 || !marks_.empty()) damaged("it does not end with one value");
    return stack_[0];
  }

 private:
  using Values = std::vector<const Value*>;

  void step(uint8_t opcode) {
    switch (opcode) {
      case kNone: return push({});
      case kNewTrue:
      case kNewFalse: return push({Kind::boolean, opcode == kNewTrue});
      case kBinInt1: return push({Kind::integer, input_.read<uint8_t>()});
      case kBinInt2: return push({Kind::integer, input_.read<uint16_t>()});
      case kBinInt: return push({Kind::integer, input_.read<int32_t>()});
      case kLong1: return push({Kind::integer, read_long()});
      case kBinUnicode: return push({.kind = Kind::string, .text = read_text(input_.read<uint32_t>())});
      case kGlobal: return push({.kind = Kind::global, .text = read_global()});
      case kEmptyTuple: return push({Kind::tuple});
      case kEmptyList: return push({Kind::list});
      case kEmptyDict: return push({Kind::dict});
      case kTuple1:
      case kTuple2:
      case kTuple3: return push({.kind = Kind::tuple, .items = pop(opcode - kTuple1 + 1)});
      case kTuple: return push({.kind = Kind::tuple, .items = pop_to_mark()});
      case kMark: return mark();
      case kAppend: return extend(Kind::list, pop(1));
      case kAppends: return extend(Kind::list, pop_to_mark());
      case kSetItem: return extend(Kind::dict, pop(2));
      case kSetItems: return extend(Kind::dict, pop_to_mark());
      case kBinPut: return remember(input_.read<uint8_t>());
      case kLongBinPut: return remember(input_.read<uint32_t>());
      case kBinGet: return recall(input_.read<uint8_t>());
      case kLongBinGet: return recall(input_.read<uint32_t>());
      case kBinPersId: return push({.kind = Kind::persistent, .items = pop_arguments()});
      case kReduce: return reduce();
      case kBuild:
        pop(1);  // a state dict's attributes, which hold the versions of its modules
        return extend(Kind::dict, {});
      default: refuse_opcode(opcode);
    }
  }

  [[noreturn]] static void damaged(std::string_view how) { fail("its pickle is damaged: {}", how); }

  int64_t read_long() {
    const std::string_view bytes = input_.take(input_.read<uint8_t>());
    if (bytes.size() > sizeof(int64_t)) fail("its pickle has an integer of {} bytes", bytes.size());
    int64_t value = !bytes.empty() && (bytes.back() & 0x80) != 0 ? -1 : 0;
    std::ranges::copy(bytes, reinterpret_cast<char*>(&value));
    return value;
  }

  std::string read_text(size_t length) {
    if (length > kMostText) fail("its pickle has a string of {} bytes; the most is {}", length, kMostText);
    return std::string(input_.take(length));
  }

  std::string read_line() {
    std::string line;
    for (char next; (next = input_.read<char>()) != '\n'; line += next) {
      if (line.size() == kMostText) damaged("the name of a global does not end");
    }
    return line;
  }

  std::string read_global() {
    std::string name = read_line() + ".";
    name += read_line();
    if (name != kOrderedDict && !is_allowed_(name)) {
      fail("its pickle names the global {:?}, which is refused: Quire reads only tensors", name);
    }
    return name;
  }

  void push(Value value) { stack_.push_back(&values_.emplace_back(std::move(value))); }

  void need(size_t count) const {
    if (stack_.size() - (marks_.empty() ? 0 : marks_.back()) < count) damaged("an opcode lacks its operands");
  }

  Value& top() const {
    need(1);
    return *stack_.back();
  }

  Values pop(size_t count) {
    need(count);
    Values popped(stack_.end() - count, stack_.end());
    stack_.resize(stack_.size() - count);
    return popped;
  }

  void mark() {
    if (marks_.size() == kMostDepth) fail("its pickle nests more than {} levels deep", kMostDepth);
    marks_.push_back(stack_.size());
  }

  Values pop_to_mark() {
    if (marks_.empty()) damaged("an opcode lacks its mark");
    Values popped = pop(stack_.size() - marks_.back());
    marks_.pop_back();
    return popped;
  }

  // Bounded, because the memo lets one tuple be copied from again and again.
  Values pop_arguments() {
    const Value& tuple = *pop(1)[0];
    if (tuple.kind != Kind::tuple || tuple.items.size() > kMostArguments) damaged("arguments are not a short tuple");
    return tuple.items;
  }

  void extend(Kind kind, const Values& more) {
    Value& container = top();
    if (container.kind != kind) damaged("an opcode changes a value of the wrong type");
    if (kind == Kind::dict && more.size() % 2 != 0) damaged("a key lacks its value");
    container.items.insert(container.items.end(), more.begin(), more.end());
  }

  void reduce() {
    Values arguments = pop_arguments();
    const Value& callee = *pop(1)[0];
    if (callee.kind != Kind::global) damaged("it calls what is not a global");
    if (callee.text != kOrderedDict) return push({Kind::call, 0, callee.text, std::move(arguments)});
    if (!arguments.empty()) fail("its pickle gives arguments to OrderedDict, which is not supported");
    push({Kind::dict});
  }

  void remember(size_t index) {
    if (index > opcodes_) damaged("an index of its memo is too large");
    if (index >= memo_.size()) memo_.resize(index + 1);
    memo_[index] = &top();
  }

  void recall(size_t index) {
    if (index >= memo_.size() || memo_[index] == nullptr) damaged("it recalls what is not in its memo");
    stack_.push_back(memo_[index]);
  }

  Cursor& input_;
  std::deque<Value>& values_;
  FunctionRef<bool(std::string_view)> is_allowed_;
  std::vector<Value*> stack_, memo_;
  std::vector<size_t> marks_;  // sizes of the stack
  size_t opcodes_ = 0;
};

}  // namespace

Pickle::Pickle(std::string_view& bytes, FunctionRef<bool(std::string_view)> is_allowed) {
  Cursor input(bytes, "its pickle");
  root_ = Machine(input, values_, is_allowed).run();
  bytes = input.rest();
}

}  // namespace quire::checkpoint
