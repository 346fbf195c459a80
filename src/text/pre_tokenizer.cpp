#include "text/pre_tokenizer.h"

#include <cstdint>

#include "text/byte_alphabet.h"
#include "text/utf8.h"

namespace quire::text {
namespace {

using Behavior = PreTokenizer::Split::Behavior;

// Whether two neighbouring spans, each a delimiter or not, stay in one piece.
bool stay_together(Behavior behavior, bool left_delimits, bool right_delimits) {
  switch (behavior) {
    case Behavior::merged_with_previous: return !left_delimits && right_delimits;
    case Behavior::merged_with_next: return left_delimits && !right_delimits;
    case Behavior::contiguous: return left_delimits == right_delimits;
    default: return false;
  }
}

// Sends each piece through the remaining steps at once, so the depth of the calls is the number of steps.
class Pipeline {
 public:
  Pipeline(const PreTokenizer& pre_tokenizer, FunctionRef<void(std::string_view)> visit)
      : pre_tokenizer_(pre_tokenizer), visit_(visit), buffers_(pre_tokenizer.steps.size()) {}

  void feed(size_t index, std::string_view text, bool at_start) {
    if (text.empty()) return;
    if (index == buffers_.size()) return visit_(text);
    std::visit([&](const auto& step) { run(step, index, text, at_start); }, pre_tokenizer_.steps[index]);
  }

 private:
  void run(const PreTokenizer::Split& step, size_t index, std::string_view text, bool at_start) {
    size_t begin = 0, end = 0;  // the piece that is being gathered
    bool last_delimits = false;
    const auto finish_piece = [&] {
      if (!last_delimits || step.behavior != Behavior::removed) {
        feed(index + 1, text.substr(begin, end - begin), at_start && begin == 0);
      }
      begin = end;
    };
    const auto add_span = [&](size_t span_end, bool delimits) {
      if (!stay_together(step.behavior, last_delimits, delimits)) finish_piece();
      end = span_end;
      last_delimits = delimits;
    };
    step.delimiter.for_each_match(text, [&](size_t match_begin, size_t match_end) {
      if (end < match_begin) add_span(match_begin, step.invert);
      add_span(match_end, !step.invert);
    });
    if (end < text.size()) add_span(text.size(), step.invert);
    finish_piece();
  }

  void run(const PreTokenizer::ReplaceSpaces& step, size_t index, std::string_view text, bool at_start) {
    std::string& buffer = buffers_[index];
    buffer.clear();
    for (const char byte : text) byte == ' ' ? buffer += step.replacement : buffer += byte;
    feed(index + 1, buffer, at_start);
  }

  void run(const PreTokenizer::EnsurePrefix& step, size_t index, std::string_view text, bool at_start) {
    if (!text.starts_with(step.prefix) && (at_start || !step.only_at_start)) {
      text = buffers_[index].assign(step.prefix).append(text);
    }
    feed(index + 1, text, at_start);
  }

  void run(PreTokenizer::SpellBytes, size_t index, std::string_view text, bool at_start) {
    std::string& buffer = buffers_[index];
    buffer.clear();
    for (const char byte : text) append_character(buffer, kLetterOfByte[static_cast<uint8_t>(byte)]);
    feed(index + 1, buffer, at_start);
  }

  const PreTokenizer& pre_tokenizer_;
  FunctionRef<void(std::string_view)> visit_;
  std::vector<std::string> buffers_;  // what each step last wrote
};

}  // namespace

void PreTokenizer::for_each_word(std::string_view text, bool at_start,
                                 FunctionRef<void(std::string_view)> visit) const {
  Pipeline(*this, visit).feed(0, text, at_start);
}

}  // namespace quire::text
