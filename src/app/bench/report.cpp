#include "app/bench/report.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>
#include <numeric>

#include "app/bench/statistics.h"
#include "base/error.h"

namespace quire::bench {
namespace {

using Object = nlohmann::ordered_json;

constexpr int kWidth = 50;

struct Measure {
  const char* key;
  const char* name;
  const char* heading;
};

constexpr Measure kMeasures[] = {
    {"ttft", "TTFT", "Time to First Token"},
    {"tpot", "TPOT", "Time per Output Token (excl. 1st token)"},
    {"itl", "ITL", "Inter-token Latency"},
    {"e2el", "E2EL", "End-to-end Latency"},
    {"client_queue_time", "Client Queue Time", "Client-side Queueing"},
    {"e2el_including_client_queue", "E2EL incl. Client Queue", "Queue-inclusive End-to-end Latency"},
};

std::vector<double> gaps(const Exchange& exchange) {
  std::vector<double> result;
  for (size_t at = 1; at < exchange.chunks.size(); ++at)
    result.push_back(exchange.chunks[at] - exchange.chunks[at - 1]);
  return result;
}

// Over the requests that succeeded.
struct Totals {
  Totals(const LoadOptions& options, std::span<const Exchange> exchanges) {
    const double start = std::ranges::min(exchanges, {}, &Exchange::sent).sent;
    for (const Exchange& exchange : exchanges) {
      if (exchange.error.empty()) add(options, exchange, exchange.sent - start);
    }
  }

  void add(const LoadOptions& options, const Exchange& exchange, double sent) {
    const double first = exchange.chunks.front();
    const double last = exchange.chunks.back();
    std::map<std::string, double> own{{"ttft", first}, {"e2el", last}};
    if (exchange.output_tokens > 1) own["tpot"] = (last - first) / static_cast<double>(exchange.output_tokens - 1);
    if (options.concurrency) own["client_queue_time"] = exchange.queued;
    if (options.concurrency && std::isfinite(options.rate)) own["e2el_including_client_queue"] = exchange.queued + last;
    for (const auto& [key, seconds] : own) milliseconds[key].push_back(1000 * seconds);
    for (const double gap : gaps(exchange)) milliseconds["itl"].push_back(1000 * gap);

    ++completed;
    good += std::ranges::all_of(options.report.goodput,
                                [&](const auto& most) { return 1000 * own[most.first] <= most.second; });
    prompt_tokens += exchange.prompt_tokens;
    output_tokens += exchange.output_tokens;
    for (const double chunk : exchange.chunks)
      peak_chunks = std::max(peak_chunks, ++chunks_by_second[static_cast<int>(sent + chunk)]);
    for (int second = static_cast<int>(sent); second <= sent + last; ++second) {
      peak_requests = std::max(peak_requests, ++requests_by_second[second]);
    }
  }

  int64_t completed = 0;
  int64_t good = 0;
  int64_t prompt_tokens = 0;
  int64_t output_tokens = 0;
  std::map<std::string, std::vector<double>> milliseconds{{"ttft", {}}, {"tpot", {}}, {"itl", {}}, {"e2el", {}}};
  std::map<int, int> chunks_by_second;
  std::map<int, int> requests_by_second;  // open at any time in it
  int peak_chunks = 0;
  int peak_requests = 0;
};

Object settings(const LoadOptions& options, const std::string& date) {
  const auto finite = [](double value) { return std::isfinite(value) ? Object(value) : Object("inf"); };
  Object result{{"date", date},
                {"endpoint_type", options.backend},
                {"backend", options.backend},
                {"label", options.report.label ? Object(*options.report.label) : Object()},
                {"model_id", options.model},
                {"tokenizer_id", options.tokenizer},
                {"num_prompts", options.dataset.prompts}};
  for (const auto& [key, value] : options.report.metadata) result[key] = value;
  result["request_rate"] = finite(options.rate);
  result["burstiness"] = finite(options.burstiness);
  result["max_concurrency"] = options.concurrency ? Object(*options.concurrency) : Object();
  return result;
}

void add_lists(Object& result, std::span<const Exchange> exchanges, bool detailed) {
  for (const Exchange& exchange : exchanges) {
    result["latencies"].push_back(exchange.chunks.empty() ? 0 : exchange.chunks.back());
    result["queue_times"].push_back(exchange.queued);
    if (!detailed) continue;
    result["input_lens"].push_back(exchange.prompt_tokens);
    result["output_lens"].push_back(exchange.error.empty() ? exchange.output_tokens : 0);
    result["ttfts"].push_back(exchange.chunks.empty() ? 0 : exchange.chunks.front());
    result["itls"].push_back(gaps(exchange));
    result["start_times"].push_back(exchange.sent);
    result["generated_texts"].push_back(exchange.text);
    result["errors"].push_back(exchange.error);
  }
}

}  // namespace

Report make_report(const LoadOptions& options, std::span<const Exchange> exchanges, double seconds,
                   const std::string& date) {
  const Totals totals(options, exchanges);
  Object result = settings(options, date);
  std::string text = fmt::format("{:=^{}}\n", " Serving Benchmark Result ", kWidth);
  const auto row = [&](const std::string& label, const std::string& key, const Object& value) {
    const std::string shown = value.is_number_float() ? fmt::format("{:.2f}", value.get<double>()) : value.dump();
    if (!value.is_null()) text += fmt::format("{:<40} {:<10}\n", label + ":", shown);
    result[key] = value;
  };
  const auto rate = [&](int64_t count) { return static_cast<double>(count) / seconds; };

  row("Successful requests", "completed", totals.completed);
  row("Failed requests", "failed", std::ssize(exchanges) - totals.completed);
  if (options.concurrency) row("Maximum request concurrency", "max_concurrency", *options.concurrency);
  if (std::isfinite(options.rate)) row("Request rate configured (RPS)", "request_rate", options.rate);
  row("Benchmark duration (s)", "duration", seconds);
  row("Total input tokens", "total_input_tokens", totals.prompt_tokens);
  row("Total generated tokens", "total_output_tokens", totals.output_tokens);
  row("Request throughput (req/s)", "request_throughput", rate(totals.completed));
  row("Request goodput (req/s)", "request_goodput",
      options.report.goodput.empty() ? Object() : Object(rate(totals.good)));
  row("Output token throughput (tok/s)", "output_throughput", rate(totals.output_tokens));
  row("Peak output token throughput (tok/s)", "max_output_tokens_per_s", static_cast<double>(totals.peak_chunks));
  row("Peak concurrent requests", "max_concurrent_requests", static_cast<double>(totals.peak_requests));
  row("Total token throughput (tok/s)", "total_token_throughput", rate(totals.prompt_tokens + totals.output_tokens));
  result["max_concurrent_requests"] = totals.peak_requests;  // printed with decimals, but saved whole
  result["rtfx"] = 0.0;                                      // seconds of audio a second

  for (const auto& [key, name, heading] : kMeasures) {
    if (std::ranges::count(options.report.measures, key) == 0 || !totals.milliseconds.contains(key)) continue;
    const Statistics statistics(totals.milliseconds.at(key));
    text += fmt::format("{:-^{}}\n", heading, kWidth);
    row(fmt::format("Mean {} (ms)", name), fmt::format("mean_{}_ms", key), statistics.mean());
    row(fmt::format("Median {} (ms)", name), fmt::format("median_{}_ms", key), statistics.percentile(50));
    result[fmt::format("std_{}_ms", key)] = statistics.deviation();
    for (const double percent : options.report.percentiles) {
      row(fmt::format("P{} {} (ms)", percent, name), fmt::format("p{}_{}_ms", percent, key),
          statistics.percentile(percent));
    }
  }
  add_lists(result, exchanges, options.report.detailed);
  return {text + std::string(kWidth, '=') + "\n", result.dump(-1, ' ', false, Object::error_handler_t::replace)};
}

}  // namespace quire::bench
