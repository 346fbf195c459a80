#include "app/bench/load.h"

#include <fmt/chrono.h>
#include <sys/resource.h>

#include <chrono>
#include <ctime>
#include <random>
#include <thread>

#include "app/api_client.h"
#include "app/bench/arrivals.h"
#include "app/bench/report.h"
#include "app/bench/result_file.h"
#include "app/flag_values.h"
#include "base/log.h"
#include "checkpoint/hub.h"
#include "server/json_text.h"
#include "text/tokenizer.h"

namespace quire::bench {
namespace {

using checkpoint::Json;
using namespace std::chrono_literals;

constexpr size_t kMostLoggedFailures = 10;

ApiClient open_client(const LoadOptions& options) {
  const bool ipv6 = options.host.find(':') != std::string::npos && !options.host.starts_with('[');
  const std::string host = ipv6 ? "[" + options.host + "]" : options.host;
  const auto url = checkpoint::Url::parse(options.base_url.empty() ? fmt::format("http://{}:{}", host, options.port)
                                                                   : options.base_url);
  if (!url) fail("--base-url, or --host and --port, must make an http or https URL");
  return {*url, options.api_key, options.headers};
}

// Tries `call` until it no longer fails, or `seconds` have passed.
void with_patience(int seconds, FunctionRef<void()> call) {
  for (const double deadline = now() + seconds;; std::this_thread::sleep_for(200ms)) {
    try {
      return call();
    } catch (const Error&) {
      if (now() >= deadline) throw;
    }
  }
}

void choose_model(const ApiClient& api, LoadOptions& options) {
  if (options.model.empty()) {
    std::vector<Json> models;
    with_patience(options.ready_seconds, [&] { models = api.call("v1/models")["data"].items(); });
    if (models.empty()) fail("the server lists no model; --model can name one");
    if (options.served_name.empty()) options.served_name = models.front()["id"].string();
    options.model = models.front()["root"].string(options.served_name);
  }
  if (options.served_name.empty()) options.served_name = options.model;
  if (options.tokenizer.empty()) options.tokenizer = options.model;
}

// A server whose tokenizer differs from ours would do more work than was asked for, so it cuts the prompts itself.
void align_prompts(const ApiClient& api, const std::string& model, std::vector<Sample>& samples) {
  const std::string head = fmt::format(R"({{"model":{},)", json_string(model));
  const auto tokenize = [&](const Sample& sample) {
    const std::string body =
        fmt::format(R"({}"add_special_tokens":false,"prompt":{}}})", head, json_string(sample.prompt));
    return api.call("tokenize", body)["tokens"].items();
  };
  try {
    if (std::ssize(tokenize(samples.front())) == samples.front().prompt_len) return;
  } catch (const Error& error) {
    return log::warning("The prompts' lengths were not checked: {}", error.what());
  }
  log::warning("The server's tokenizer is another one, so prompts that are too long for it are cut");
  for (Sample& sample : samples) {
    const std::vector<Json> tokens = tokenize(sample);
    if (std::ssize(tokens) <= sample.prompt_len) continue;
    std::string ids;
    for (int at = 0; at < sample.prompt_len; ++at) append_number(next_item(ids), tokens[at].integer(0, kMostInt));
    sample.prompt = api.call("detokenize", fmt::format(R"({}"tokens":[{}]}})", head, ids))["prompt"].string();
  }
}

// `fresh` keeps it out of the prefix cache of every other request.
std::string request_body(const LoadOptions& options, const Sample& sample, bool fresh = false) {
  std::map<std::string, std::string> fields = options.fields;
  const std::string prompt = json_string(sample.prompt);
  fields.insert({{"model", json_string(options.served_name)}, {"stream", "true"}});
  fields.emplace("stream_options", R"({"include_usage":true})");
  fields.emplace(options.chat() ? "max_completion_tokens" : "max_tokens", std::to_string(sample.output_len));
  if (options.chat()) {
    fields.emplace("messages", fmt::format(R"([{{"role":"user","content":[{{"type":"text","text":{}}}]}}])", prompt));
  } else {
    fields.insert({{"prompt", prompt}, {"repetition_penalty", "1.0"}});
  }
  if (options.dataset.kind == DatasetKind::random) fields.emplace("ignore_eos", "true");
  if (fresh) fields["cache_salt"] = fmt::format(R"("warm-up-{:x}")", std::random_device{}());
  std::string members;
  for (const auto& [key, value] : fields) next_item(members) += json_string(key) + ":" + value;
  return "{" + members + "}";
}

// Not the chunk that only names the role, nor one that only ends the reply. Empty text counts: it is part of a
// character.
bool has_output(const Json& delta) {
  const auto filled = [&](const char* key) { return !delta[key].string("").empty(); };
  if (filled("content") || filled("reasoning") || filled("reasoning_content") || !delta["tool_calls"].empty())
    return true;
  return delta["content"].is_string() && !delta.has("role");
}

Exchange exchange(const ApiClient& api, const LoadOptions& options, const Sample& sample, std::string body) {
  Exchange result{.sent = now(), .prompt_tokens = sample.prompt_len};
  const auto take = [&](const Json& chunk) {
    const double time = now() - result.sent;
    if (const Json usage = chunk["usage"]) {
      result.output_tokens = usage["completion_tokens"].integer(0, kMostInt);
      if (usage["prompt_tokens"]) result.prompt_tokens = usage["prompt_tokens"].integer(0, kMostInt);
    }
    const std::vector<Json> choices = chunk["choices"].items();
    if (choices.empty() || (options.chat() && !has_output(choices[0]["delta"]))) return;
    result.chunks.push_back(time);
    result.text += (options.chat() ? choices[0]["delta"]["content"] : choices[0]["text"]).string("");
  };
  try {
    api.stream(std::string_view(options.endpoint).substr(1), std::move(body), take);
    if (result.chunks.empty()) fail("the reply had no output");
  } catch (const std::exception& error) {
    result.error = error.what();
  }
  return result;
}

void warm_up(const ApiClient& api, const LoadOptions& options, const Sample& sample) {
  const auto attempt = [&] {
    // Not every server knows `cache_salt`.
    if (exchange(api, options, sample, request_body(options, sample, /*fresh=*/true)).error.empty())
      return std::string();
    return exchange(api, options, sample, request_body(options, sample)).error;
  };
  if (options.ready_seconds > 0) {
    with_patience(options.ready_seconds, [&] {
      if (const std::string error = attempt(); !error.empty()) fail("the server did not become ready: {}", error);
    });
  }
  send_all(std::vector<double>(options.warmups), options.concurrency.value_or(kMostInt), options.show_progress,
           [&](size_t /*index*/, double /*arrived*/) { attempt(); });
}

std::string result_path(const LoadOptions& options, const std::string& date) {
  const ReportOptions& report = options.report;
  if (!report.save && !report.append) return {};
  if (!report.folder.empty()) std::filesystem::create_directories(report.folder);
  const std::string usual = fmt::format("{}-{}{}qps{}-{}-{}.json", report.label.value_or(options.backend), options.rate,
                                        std::fmod(options.rate, 1) == 0 ? ".0" : "",
                                        options.concurrency ? fmt::format("-concurrency{}", *options.concurrency) : "",
                                        split(options.model, '/').back(), date);
  return std::filesystem::path(report.folder) / (report.file.empty() ? usual : report.file);
}

std::string local_date() {
  const std::time_t time = std::time(nullptr);
  std::tm parts{};
  return fmt::format("{:%Y%m%d-%H%M%S}", *localtime_r(&time, &parts));
}

// Each open request takes four descriptors, and the usual soft limit is 1,024.
void allow_many_files() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

void run(LoadOptions options) {
  if (options.endpoint.empty()) options.endpoint = options.chat() ? "/v1/chat/completions" : "/v1/completions";
  if (options.chat()) options.dataset.chat_template = false;  // the server applies it
  allow_many_files();
  const ApiClient api = open_client(options);
  choose_model(api, options);
  std::filesystem::path folder;
  read_named("the tokenizer, which --tokenizer can name",
             [&] { folder = locate_model(options.tokenizer, {.files = HubOptions::Files::tokenizer}); });
  std::vector<Sample> samples = make_samples(options.dataset, folder);
  const std::string date = local_date();
  const ResultFile file(result_path(options, date), options.report.append);
  warm_up(api, options, samples.front());
  if (options.dataset.path.empty()) align_prompts(api, options.served_name, samples);

  std::vector<Exchange> exchanges(samples.size());
  const std::vector<double> arrivals =
      arrival_times(samples.size(), options.rate, options.burstiness, options.dataset.seed);
  const double seconds = send_all(
      arrivals, options.concurrency.value_or(kMostInt), options.show_progress, [&](size_t index, double arrived) {
        exchanges[index] = exchange(api, options, samples[index], request_body(options, samples[index]));
        exchanges[index].queued = exchanges[index].sent - arrived;
      });

  size_t failures = 0;
  std::optional<Tokenizer> tokenizer;  // for a server that reports no usage
  for (Exchange& each : exchanges) {
    if (!each.error.empty() && ++failures <= kMostLoggedFailures) log::warning("A request failed: {}", each.error);
    if (!each.error.empty() || each.output_tokens > 0) continue;
    if (!tokenizer) tokenizer.emplace(folder);
    each.output_tokens = std::ssize(tokenizer->encode(each.text, /*add_special_tokens=*/false));
  }
  const Report report = make_report(options, exchanges, seconds, date);
  fmt::print("{}", report.text);
  file.write(report.json);
  if (failures == exchanges.size()) fail("every request failed, the first because {}", exchanges.front().error);
}

}  // namespace quire::bench
