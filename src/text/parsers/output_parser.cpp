#include "text/parsers/output_parser.h"

#include <algorithm>
#include <random>
#include <utility>

#include "text/parsers/marker_finder.h"
#include "text/parsers/output_format.h"
#include "text/utf8.h"

namespace quire {
namespace {

using namespace parsers;
using Kind = ParsedDelta::Kind;

std::string make_id(bool is_short) {
  constexpr std::string_view kAlphabet = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  thread_local std::mt19937_64 random = [] {
    std::random_device device;
    std::seed_seq seed{device(), device(), device(), device()};
    return std::mt19937_64(seed);
  }();
  std::string id = is_short ? "" : "chatcmpl-tool-";
  for (int i = 0; i < (is_short ? 9 : 16); ++i) id += kAlphabet[random() % (is_short ? kAlphabet.size() : 16)];
  return id;
}

}  // namespace

// Each byte passes through three stages: whole characters, then the reasoning, then the answer.
struct OutputParser::State final : CallSink {
  explicit State(std::shared_ptr<const OutputFormat::Parts> parts)
      : format(std::move(parts)),
        phase(format->reasoning_state == ReasoningState::closed ? Phase::answer : Phase::before_reasoning) {}

  void put_byte(char byte) {
    if (!character.empty() && !text::continues(character, byte)) put_character(text::kReplacementCharacter);
    character += byte;
    const size_t length = text::character_length(character[0]);
    if (length <= character.size()) put_character(length == 0 ? text::kReplacementCharacter : character);
  }

  void put_character(std::string_view whole) {
    put(whole);
    character.clear();
  }

  void put(std::string_view bytes) {
    for (const char byte : bytes) {
      switch (phase) {
        case Phase::before_reasoning: put_before_reasoning(byte); break;
        case Phase::reasoning: put_reasoning(byte); break;
        case Phase::answer: put_answer(byte); break;
      }
    }
  }

  void finish() {
    if (!character.empty()) put_character(text::kReplacementCharacter);
    if (phase == Phase::before_reasoning) start_without_marker();
    if (phase == Phase::reasoning) return emit(Kind::reasoning, finder.release());
    if (reader) {
      reader->finish();
      end_reader();
    }
    if (after_call) return;  // all that is held is layout, or a tag that was cut short
    add_content(finder.release());
    emit(Kind::content, std::exchange(spaces, {}));
  }

  // The output may have the start marker even if the prompt has it too.
  void put_before_reasoning(char byte) {
    const std::string_view start = format->reasoning.start;
    opening += byte;
    if (byte == start[start_matched]) {
      if (++start_matched == start.size()) phase = Phase::reasoning;
    } else if (start_matched > 0 || !is_space(byte)) {
      start_without_marker();
    }
  }

  void start_without_marker() {
    phase = format->reasoning_state == ReasoningState::open ? Phase::reasoning : Phase::answer;
    put(std::exchange(opening, {}));
  }

  void put_reasoning(char byte) {
    std::string thought;
    const std::string_view end = finder.put(byte, format->reasoning_ends, thought);
    emit(Kind::reasoning, thought);
    if (end.empty()) return;
    phase = Phase::answer;
    if (end != format->reasoning.end) put(end);
  }

  void put_answer(char byte) {
    const ToolFormat* tools = format->calls;
    if (tools == nullptr) return emit(Kind::content, {&byte, 1});
    if (reader && put_call(byte)) return;
    if (tools->lead != 0 && byte == tools->lead && (!has_content || after_call) && !finder.holds()) {
      reader = tools->read({*this, format->tools, {}});
      if (put_call(byte)) return;
    }
    std::string plain;
    const std::string_view marker = finder.put(byte, format->answer_markers, plain);
    add_content(plain);
    if (marker.empty()) return;
    if (std::ranges::count(tools->openers, marker) > 0) {
      reader = tools->read({*this, format->tools, marker});
      unsettled = marker;
    } else if (!after_call) {
      add_content(marker);
    }
  }

  bool put_call(char byte) {
    settled = false;
    const bool taken = reader->put(byte);
    if (!taken) end_reader();
    if (taken && !settled) unsettled += byte;
    return taken;
  }

  // The text is not searched for openers again, which keeps the time linear.
  void end_reader() {
    reader.reset();
    add_content(std::exchange(unsettled, {}));
  }

  // White space waits for more content, since around calls it is only layout.
  void add_content(std::string_view bytes) {
    for (const char byte : bytes) {
      spaces += byte;
      if (is_space(byte)) continue;
      if (after_call && !has_content) spaces = byte;
      emit(Kind::content, spaces);
      spaces.clear();
      has_content = true;
      after_call = false;
    }
  }

  void call(std::string_view name) override {
    settle();
    after_call = true;
    dropping = calls > 0 && !format->several;
    if (!dropping) deltas.push_back({Kind::call, std::string(name), calls++, make_id(format->calls->short_ids)});
  }

  void arguments(std::string_view piece) override {
    settle();
    if (!dropping) emit(Kind::arguments, piece);
  }

  void settle() override {
    settled = true;
    unsettled.clear();
  }

  void emit(Kind kind, std::string_view bytes) {
    if (bytes.empty()) return;
    if (deltas.empty() || deltas.back().kind != kind) {
      deltas.push_back({.kind = kind, .index = kind == Kind::arguments ? calls - 1 : 0});
    }
    deltas.back().text += bytes;
  }

  enum class Phase : uint8_t { before_reasoning, reasoning, answer };

  std::shared_ptr<const OutputFormat::Parts> format;
  Phase phase;
  std::vector<ParsedDelta> deltas;  // not yet handed over
  std::string character;            // its first bytes
  MarkerFinder finder;

  std::string opening;  // white space, then `start_matched` bytes of the start marker
  size_t start_matched = 0;

  std::string spaces;
  bool has_content = false;
  bool after_call = false;  // no content has come since the last call

  std::unique_ptr<CallReader> reader;
  std::string unsettled;
  bool settled = false;  // by the byte being read
  int calls = 0;
  bool dropping = false;  // the current call, as one too many
};

OutputParser::OutputParser(const OutputFormat& format) : state_(std::make_unique<State>(format.parts_)) {}
OutputParser::OutputParser(OutputParser&&) noexcept = default;
OutputParser& OutputParser::operator=(OutputParser&&) noexcept = default;
OutputParser::~OutputParser() = default;

std::vector<ParsedDelta> OutputParser::feed(std::string_view text) {
  for (const char byte : text) state_->put_byte(byte);
  return std::exchange(state_->deltas, {});
}

std::vector<ParsedDelta> OutputParser::finish() {
  state_->finish();
  return std::exchange(state_->deltas, {});
}

bool OutputParser::in_reasoning() const {
  if (state_->phase == State::Phase::before_reasoning) return state_->format->reasoning_state == ReasoningState::open;
  return state_->phase == State::Phase::reasoning;
}

int OutputParser::calls() const { return state_->calls; }

}  // namespace quire
