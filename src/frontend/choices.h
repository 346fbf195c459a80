#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "frontend/generation.h"
#include "frontend/observer.h"
#include "frontend/output.h"
#include "frontend/request_builder.h"

namespace quire {

// The choices of one request while the engine has them: their outputs, their usage and their times.
class Choices {
 public:
  // Takes the prompts and the rules of `built`.
  Choices(BuiltRequests& built, ChoiceRecord::Time arrival);

  // Takes one step's events of a choice that is open. `observer` may be null, here and below.
  std::optional<Delta> add(int index, std::span<const TokenEvent> events, ChoiceRecord::Time now, Observer* observer);

  // Ends a choice that is open.
  void end(int index, ChoiceRecord::End how, Observer* observer);

  int size() const { return static_cast<int>(choices_.size()); }
  bool is_open(int index) const { return choices_[index].open; }
  bool all_ended() const { return open_ == 0; }
  const std::vector<PromptInfo>& prompts() const { return prompts_; }
  const Usage& usage() const { return usage_; }

 private:
  struct Choice {
    Output output;
    ChoiceRecord record;
    int reported_reasoning = 0;
    bool open = true;
  };

  struct Group {  // the choices of one prompt
    int open = 0;
    int longest = 0;
  };

  std::shared_ptr<const OutputRules> rules_;
  std::vector<PromptInfo> prompts_;
  int n_;
  bool scores_prompt_;
  std::vector<Choice> choices_;
  std::vector<Group> groups_;
  int open_;
  Usage usage_;
};

}  // namespace quire
