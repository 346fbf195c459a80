#include "server/metrics.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "text/utf8.h"

namespace quire {
namespace {

constexpr std::array kEndNames{"stop", "length", "abort", "error", "repetition"};

std::vector<double> first_token_bounds() {
  return {0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75,
          1,     2.5,   5,    7.5,  10,   20,   40,   80,  160,  640, 2560};
}

std::vector<double> token_bounds() {
  return {0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80};
}

std::vector<double> request_bounds() {
  return {0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680};
}

// 1, 2, 5, 10, 20, 50 and so on.
std::vector<double> count_bounds(int most) {
  std::vector<double> bounds;
  for (int64_t power = 1; power <= most; power *= 10) {
    for (const int64_t bound : {power, 2 * power, 5 * power}) {
      if (bound <= most) bounds.push_back(static_cast<double>(bound));
    }
  }
  return bounds;
}

double seconds(std::chrono::steady_clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

std::string label_value(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const size_t valid = text::valid_length(text);
    for (const char byte : text.substr(0, valid)) {
      if (byte == '"' || byte == '\\' || byte == '\n') out += '\\';
      out += byte == '\n' ? 'n' : byte;
    }
    if (valid < text.size()) out += text::kReplacementCharacter;
    text.remove_prefix(std::min(valid + 1, text.size()));
  }
  return out;
}

class Page {
 public:
  explicit Page(std::string_view model) : labels_(fmt::format(R"(engine="0",model_name="{}")", label_value(model))) {}

  void family(std::string_view name, std::string_view type, std::string_view help) {
    fmt::format_to(std::back_inserter(text), "# HELP vllm:{0} {1}\n# TYPE vllm:{0} {2}\n", name, help, type);
  }

  // `labels` is empty or starts with a comma.
  void sample(std::string_view name, std::string_view suffix, std::string_view labels, double value) {
    fmt::format_to(std::back_inserter(text), "vllm:{}{}{{{}{}}} {}\n", name, suffix, labels_, labels, value);
  }

  void gauge(std::string_view name, std::string_view help, double value) {
    family(name, "gauge", help);
    sample(name, "", "", value);
  }

  void counter(std::string_view name, std::string_view help, int64_t value) {
    family(name, "counter", help);
    sample(name, "", "", static_cast<double>(value));
  }

  void histogram(std::string_view name, std::string_view help, const Histogram& histogram) {
    family(name, "histogram", help);
    double count = 0;
    for (size_t i = 0; i < histogram.counts.size(); ++i) {
      count += static_cast<double>(histogram.counts[i]);
      // Queries match `le` as text, so it is spelled as Python spells a float.
      std::string bound = i < histogram.bounds.size() ? fmt::format("{}", histogram.bounds[i]) : "+Inf";
      if (bound.find_first_of(".+") == std::string::npos) bound += ".0";
      sample(name, "_bucket", fmt::format(R"(,le="{}")", bound), count);
    }
    sample(name, "_count", "", count);
    sample(name, "_sum", "", histogram.sum);
  }

  std::string text;

 private:
  std::string labels_;
};

void write_engine(Page& page, const Engine& engine) {
  const EngineStats stats = engine.stats();
  const Capacity& capacity = engine.capacity();
  page.gauge("num_requests_running", "Sequences that hold a row.", stats.running);
  page.gauge("num_requests_waiting", "Sequences that wait for a row.", stats.waiting);
  for (const char* name : {"kv_cache_usage_perc", "gpu_cache_usage_perc"}) {
    page.gauge(name, "Share of the cache's blocks in use, from 0 to 1.",
               static_cast<double>(stats.used_blocks) / std::max(capacity.blocks, 1));
  }
  for (const char* name : {"prefix_cache_queries_total", "gpu_prefix_cache_queries_total"}) {
    page.counter(name, "Prompt tokens looked up in the prefix cache.", stats.prefix_queries);
  }
  for (const char* name : {"prefix_cache_hits_total", "gpu_prefix_cache_hits_total"}) {
    page.counter(name, "Prompt tokens found in the prefix cache.", stats.cached_tokens);
  }
  page.counter("num_preemptions_total", "Times that a sequence had to give up its blocks.", stats.preemptions);

  Histogram steps({StepHistogram::kBounds.begin(), StepHistogram::kBounds.end()});
  steps.counts.assign(stats.step_tokens.counts.begin(), stats.step_tokens.counts.end());
  steps.sum = static_cast<double>(stats.step_tokens.sum);
  page.histogram("iteration_tokens_total", "Tokens in a step.", steps);

  page.family("cache_config_info", "gauge", "The cache's settings, as labels.");
  page.text += fmt::format(
      R"(vllm:cache_config_info{{block_size="{}",enable_prefix_caching="{}",engine="0",num_gpu_blocks="{}"}} 1)"
      "\n",
      capacity.groups.empty() ? 0 : capacity.groups.front().block_tokens,
      engine.config().prefix_caching ? "True" : "False", capacity.blocks);
}

}  // namespace

Histogram::Histogram(std::vector<double> upper_bounds) : bounds(std::move(upper_bounds)), counts(bounds.size() + 1) {}

void Histogram::add(double value) {
  ++counts[std::ranges::lower_bound(bounds, value) - bounds.begin()];
  sum += value;
}

Metrics::Counts::Counts(int model_len)
    : first_token(first_token_bounds()),
      inter_token(token_bounds()),
      per_output_token(token_bounds()),
      end_to_end(request_bounds()),
      queue(request_bounds()),
      prefill(request_bounds()),
      decode(request_bounds()),
      inference(request_bounds()),
      prompt(count_bounds(model_len)),
      generation(count_bounds(model_len)),
      most_generation(count_bounds(model_len)),
      max_tokens(count_bounds(model_len)),
      n(count_bounds(20)) {}

Metrics::Metrics(std::string model_name, int model_len) : model_name_(std::move(model_name)), counts_(model_len) {}

void Metrics::on_tokens(const ChoiceRecord& choice, int tokens,
                        std::optional<std::chrono::steady_clock::duration> gap) {
  const std::scoped_lock lock(mutex_);
  counts_.generation_tokens += tokens;
  if (gap) return counts_.inter_token.add(seconds(*gap));
  counts_.prompt_tokens += choice.prompt_tokens;
  counts_.cached_tokens += choice.cached_tokens;
  counts_.first_token.add(seconds(choice.first_token - choice.arrival));
}

void Metrics::on_choice_end(const ChoiceRecord& choice, ChoiceRecord::End end) {
  const std::scoped_lock lock(mutex_);
  ++counts_.ends.at(static_cast<size_t>(end));
  counts_.prompt.add(choice.prompt_tokens);
  counts_.generation.add(choice.output_tokens);
  counts_.max_tokens.add(choice.max_tokens);
  if (choice.output_tokens == 0) return;
  const double decode = seconds(choice.last_token - choice.first_token);
  counts_.end_to_end.add(seconds(choice.last_token - choice.arrival));
  counts_.queue.add(seconds(choice.scheduled - choice.queued));
  counts_.prefill.add(seconds(choice.first_token - choice.scheduled));
  counts_.decode.add(decode);
  counts_.inference.add(seconds(choice.last_token - choice.scheduled));
  if (choice.output_tokens > 1) counts_.per_output_token.add(decode / (choice.output_tokens - 1));
}

void Metrics::on_prompt_end(int n, int most_output_tokens) {
  const std::scoped_lock lock(mutex_);
  counts_.n.add(n);
  counts_.most_generation.add(most_output_tokens);
}

std::string Metrics::page(const Engine& engine) const {
  std::unique_lock lock(mutex_);
  const Counts counts = counts_;
  lock.unlock();

  Page page(model_name_);
  write_engine(page, engine);
  page.counter("prompt_tokens_total", "Prompt tokens, cached ones included.", counts.prompt_tokens);
  page.counter("prompt_tokens_cached_total", "Prompt tokens that were not computed.", counts.cached_tokens);
  page.counter("generation_tokens_total", "Output tokens.", counts.generation_tokens);
  page.family("request_success_total", "counter", "Sequences that have ended.");
  for (size_t i = 0; i < kEndNames.size(); ++i) {
    page.sample("request_success_total", "", fmt::format(R"(,finished_reason="{}")", kEndNames.at(i)),
                static_cast<double>(counts.ends.at(i)));
  }
  page.histogram("time_to_first_token_seconds", "From arrival to the first token.", counts.first_token);
  for (const char* name : {"inter_token_latency_seconds", "time_per_output_token_seconds"}) {
    page.histogram(name, "Between two steps that gave a sequence tokens.", counts.inter_token);
  }
  page.histogram("request_time_per_output_token_seconds", "A sequence's mean time for a token after its first.",
                 counts.per_output_token);
  page.histogram("e2e_request_latency_seconds", "From arrival to the last token.", counts.end_to_end);
  page.histogram("request_queue_time_seconds", "From entering the queue to the first step.", counts.queue);
  page.histogram("request_prefill_time_seconds", "From the first step to the first token.", counts.prefill);
  page.histogram("request_decode_time_seconds", "From the first token to the last.", counts.decode);
  page.histogram("request_inference_time_seconds", "From the first step to the last token.", counts.inference);
  page.histogram("request_prompt_tokens", "Tokens in a sequence's prompt.", counts.prompt);
  page.histogram("request_generation_tokens", "Tokens in a sequence's output.", counts.generation);
  page.histogram("request_max_num_generation_tokens", "Tokens in a prompt's longest output.", counts.most_generation);
  page.histogram("request_params_max_tokens", "A sequence's limit on output tokens.", counts.max_tokens);
  page.histogram("request_params_n", "Choices asked for a prompt.", counts.n);
  return std::move(page.text);
}

}  // namespace quire
