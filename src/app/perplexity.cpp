#include "app/perplexity.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <fstream>
#include <iterator>
#include <memory>
#include <string>
#include <vector>

#include "app/load.h"
#include "app/logits_file.h"
#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

namespace quire {
namespace {

std::string read_text(const std::filesystem::path& path) {
  if (std::filesystem::is_directory(path)) fail("{} is a folder, not a text file", path.string());
  std::ifstream file(path, std::ios::binary);
  if (!file) fail("cannot read {}: {}", path.string(), std::strerror(errno));
  std::string content(std::istreambuf_iterator<char>(file), {});
  if (const size_t valid = text::valid_length(content); valid < content.size()) {
    fail("{} is not UTF-8: the first bad byte is at offset {}", path.string(), valid);
  }
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (content.starts_with(kByteOrderMark)) content.erase(0, kByteOrderMark.size());
  return content;
}

// A run with its files opened and checked, and nothing loaded yet.
struct OpenRun {
  OpenRun(const PerplexityRun& wanted, const std::string& text, std::optional<int64_t> max_tokens)
      : run(wanted), folders(locate(run.source)), checkpoint(folders.model, checkpoint_options(run.source, folders)) {
    tokens = Tokenizer(folders.tokenizer).encode(text, /*add_special_tokens=*/false);
    if (max_tokens && *max_tokens < std::ssize(tokens)) tokens.resize(*max_tokens);
    if (const auto highest = std::ranges::max_element(tokens); highest != tokens.end() && *highest >= vocab_size()) {
      fail("the tokenizer gives id {}, but the model has only {} tokens", *highest, vocab_size());
    }
  }

  int vocab_size() const { return checkpoint.config().vocab_size; }

  const PerplexityRun& run;
  ModelFolders folders;
  Checkpoint checkpoint;
  std::vector<Token> tokens;
};

// What the flags leave open is sized for one batch of windows.
ModelOptions fit(ModelOptions options, int window, int batch_size) {
  if (!options.max_model_len) options.max_model_len = window;
  if (!options.max_num_seqs) options.max_num_seqs = batch_size;
  options.cache_for = {.sequences = batch_size, .tokens = window};
  options.enable_prefix_caching = false;
  return options;
}

Score load_and_score(const OpenRun& open, std::span<const Window> windows, LogitsFile* save,
                     const LogitsFile* reference) {
  const PerplexityRun& run = open.run;
  const ModelOptions model = fit(run.model, windows.front().positions() + 1, run.batch_size);
  const std::unique_ptr<Executor> executor = load_executor(open.checkpoint, model);
  QUIRE_CHECK(executor->capacity().vocab_size == open.vocab_size());
  const Score result = score(*executor, windows,
                             {.mode = run.mode,
                              .batch_size = run.batch_size,
                              .chunked_prefill = model.enable_chunked_prefill,
                              .save = save,
                              .reference = reference});
  if (save) save->finish();
  return result;
}

struct Report {
  size_t tokens = 0;
  size_t windows = 0;
  int64_t positions = 0;
  Score first;
  std::optional<Score> second;

  double speed(const Score& score) const { return static_cast<double>(positions) / score.seconds; }
};

void print_json(const Report& report) {
  const auto members = [&](const Score& score) {
    const double value = std::exp(score.loss);
    return fmt::format(
        R"("perplexity": {}, "loss": {}, "seconds": {}, "tokens_per_second": {}, "steps": {}, "preemptions": {})",
        std::isfinite(value) ? fmt::to_string(value) : "null", score.loss, score.seconds, report.speed(score),
        score.steps, score.preemptions);
  };
  fmt::print(R"({{"tokens": {}, "windows": {}, "positions": {}, {})", report.tokens, report.windows, report.positions,
             members(report.first));
  if (const auto& second = report.second) {
    fmt::print(R"(, "compare": {{{}, "kl_divergence": {}, "top_token_agreement": {}}})", members(*second),
               second->kl_divergence, second->top_token_agreement);
  }
  fmt::print("}}\n");
}

void print_table(const Report& report) {
  const Score& first = report.first;
  fmt::print("tokens               {} in {} window{}, {} scored\n", report.tokens, report.windows,
             report.windows == 1 ? "" : "s", report.positions);
  fmt::print("perplexity           {:.4f}\n", std::exp(first.loss));
  fmt::print("speed                {:.0f} tokens/s\n", report.speed(first));
  if (!report.second) return;
  const Score& second = *report.second;
  fmt::print("\nwith the --compare flags\n");
  fmt::print("perplexity           {:.4f} ({:+.2f}%)\n", std::exp(second.loss),
             100 * std::expm1(second.loss - first.loss));
  fmt::print("speed                {:.0f} tokens/s\n", report.speed(second));
  fmt::print("mean KL divergence   {:.6f}\n", second.kl_divergence);
  fmt::print("same top token       {:.2f}%\n", 100 * second.top_token_agreement);
}

}  // namespace

void perplexity(const PerplexityOptions& options) {
  const std::string text = read_text(options.file);
  const OpenRun first(options.first, text, options.max_tokens);
  const std::vector<Window> windows = cut_windows(first.tokens, options.window);
  if (windows.empty()) fail("{} is too short: scoring needs at least 2 tokens", options.file.string());
  Report report{.tokens = first.tokens.size(), .windows = windows.size(), .positions = windows.back().end_position()};

  std::optional<OpenRun> second;
  std::optional<LogitsFile> first_logits;
  std::optional<LogitsFile> second_logits;
  if (options.second) {
    second.emplace(*options.second, text, options.max_tokens);
    if (second->tokens != first.tokens || second->vocab_size() != first.vocab_size()) {
      fail("--compare needs two models with the same tokenizer and vocabulary size");
    }
    if (const auto& path = second->run.save_logits; !path.empty()) {
      second_logits.emplace(path, report.positions, first.vocab_size());
    }
  }
  if (second || !first.run.save_logits.empty()) {
    first_logits.emplace(first.run.save_logits, report.positions, first.vocab_size());
  }

  report.first = load_and_score(first, windows, first_logits ? &*first_logits : nullptr, nullptr);
  if (second)
    report.second = load_and_score(*second, windows, second_logits ? &*second_logits : nullptr, &*first_logits);
  (options.json ? print_json : print_table)(report);
}

}  // namespace quire
