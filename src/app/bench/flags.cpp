#include "app/bench/flags.h"

#include <algorithm>

#include "app/json_values.h"

namespace quire::bench {
namespace {

constexpr int kMostTokens = 1 << 24;

// vLLM's flags that are known but not listed. A name that ends in ! is a switch.
void add_hidden(FlagParser& parser, std::string_view names, const Reader& read) {
  for (std::string name : split(names, ' ')) {
    const bool toggle = name.ends_with('!');
    if (toggle) name.pop_back();
    parser.add(
        {.names = {name}, .takes = toggle ? Takes::toggle : Takes::list, .read = [read, toggle](const Words& values) {
           if (!toggle || values[0] == "true") read(values[0]);
         }});
  }
}

void refuse(FlagParser& parser, std::string_view names, const char* reason) {
  add_hidden(parser, names, [reason](Text) { fail("this is not supported: {}", reason); });
}

void add_common_refusals(FlagParser& parser) {
  refuse(parser, "--use-beam-search!", "Quire has no beam search");
  refuse(parser, "--profile!", "a benchmark starts no profiler");
}

DatasetKind parse_dataset(Text name) {
  using enum DatasetKind;
  if (name == "hf") {
    fail("'hf' is not supported: it needs Python's datasets library. Save the prompts as JSON lines, and use 'custom'");
  }
  return parse_choice<DatasetKind>(
      name, {{"random", random}, {"sharegpt", sharegpt}, {"custom", custom}, {"prefix_repetition", prefix_repetition}});
}

Reader spread(double& target) {
  return [&target](Text value) {
    target = parse_number(value, 0, 1);
    if (target == 1) fail("it must be under 1");
  };
}

// Flags are read in the order in which they are added, so these come first, and the later of two lengths wins.
void add_dataset_choice(FlagParser& parser, DatasetOptions& options, bool serving) {
  const FlagGroup group{parser, "Dataset"};
  group.add("--dataset-path", "FILE", "ShareGPT's JSON list, or for custom a `prompt` on each JSON line",
            [&options, serving](Text value) {
              options.path = value;
              if (!serving) options.kind = DatasetKind::sharegpt;
            });
  group.add(
      "--dataset-name", "NAME",
      fmt::format("random, sharegpt, custom or prefix_repetition (random{})", serving ? "" : "; sharegpt with a path"),
      [&options, serving](Text value) {
        options.kind = parse_dataset(value);
        if (serving && options.kind == DatasetKind::custom) options.output_len = 256;
      });
  group.add("--num-prompts", "N", "0 is all of a file's (1000)", integer(options.prompts, 0));
  group.toggle("--disable-shuffle", "Keep the file's order (off)", options.shuffle, /*inverted=*/true);
  group.toggle("--oversample", "Repeat prompts if the file has too few; --no-oversample does not (on)",
               options.oversample);
  group.toggle("--skip-chat-template", "Send custom's prompts as they are (off)", options.chat_template,
               /*inverted=*/true);
  refuse(parser, "--hf-subset --hf-split --hf-name --hf-output-len", "Quire does not read Hugging Face datasets");
}

// A flag of one dataset, which gets a notice with any other.
void add_own(FlagParser& parser, DatasetOptions& options, DatasetKind kind, Text name, Text help, const Reader& read) {
  FlagGroup{parser, "Dataset"}.add(name, "N", help, [&parser, &options, kind, name, read](Text value) {
    options.kind == kind ? read(value) : parser.notice(name + " has no effect with this dataset");
  });
}

void add_general_lengths(FlagParser& parser, DatasetOptions& options) {
  add_own(parser, options, DatasetKind::random, "--input-len", "As --random-input-len",
          integer(options.input_len, 0, kMostTokens));
  FlagGroup{parser, "Dataset"}.add("--output-len", "N", "For any dataset", integer(options.output_len, 1, kMostTokens));
}

void add_own_lengths(FlagParser& parser, DatasetOptions& options, bool serving) {
  using enum DatasetKind;
  const auto add = [&](DatasetKind kind, Text name, Text help, const Reader& read) {
    add_own(parser, options, kind, name, help, read);
  };
  const Reader output = integer(options.output_len, 1, kMostTokens);
  add(random, "--random-input-len", "Tokens in a prompt, with any BOS (1024)",
      integer(options.input_len, 0, kMostTokens));
  add(random, "--random-output-len", "Tokens in a reply (128)", output);
  add(random, "--random-prefix-len", "Further tokens, which open every prompt (0)",
      integer(options.shared_len, 0, kMostTokens));
  add(random, "--random-range-ratio", R"(Lengths vary by this share, or by {"input": N, "output": N} (0))",
      [&options](Text value) {
        const std::string both = value.starts_with('{') ? normalize_json(value) : "";
        if (!both.empty())
          return read_members(both,
                              {{"input", spread(options.input_spread)}, {"output", spread(options.output_spread)}});
        spread(options.input_spread)(value);
        options.output_spread = options.input_spread;
      });
  add(sharegpt, "--sharegpt-output-len", "Tokens in a reply (as in the file's)", output);
  add(custom, "--custom-output-len",
      fmt::format("Tokens in a reply; -1 is each line's `output_tokens` ({})", serving ? 256 : -1),
      [&options, output](Text value) { value == "-1" ? options.output_len.reset() : output(value); });
  add(prefix_repetition, "--prefix-repetition-prefix-len", "Tokens that a group shares (256)",
      integer(options.prefix_len, 0, kMostTokens));
  add(prefix_repetition, "--prefix-repetition-suffix-len", "Tokens of a prompt's own (256)",
      integer(options.suffix_len, 0, kMostTokens));
  add(prefix_repetition, "--prefix-repetition-num-prefixes", "Groups, of equal size (10)",
      integer(options.prefixes, 1));
  add(prefix_repetition, "--prefix-repetition-output-len", "Tokens in a reply (128)", output);
}

KeyValues parse_pairs(const Words& words, char separator) {
  const auto trim = [](std::string text) {
    text.erase(0, text.find_first_not_of(' '));
    return text.erase(text.find_last_not_of(' ') + 1);
  };
  KeyValues pairs;
  for (Text word : words) {
    const size_t at = word.find(separator);
    if (at == 0 || at == word.npos || std::ranges::any_of(word, [](unsigned char c) { return c < ' '; })) {
      fail("each must be KEY{}VALUE, on one line", separator);
    }
    pairs.emplace_back(trim(word.substr(0, at)), trim(word.substr(at + 1)));
  }
  return pairs;
}

void add_server(FlagParser& parser, LoadOptions& options) {
  const FlagGroup group{parser, "Server"};
  group.add("--backend", "NAME", "openai (or vllm) for completions, or openai-chat (openai)", [&options](Text value) {
    parse_choice<int>(value, {{"openai", 0}, {"vllm", 0}, {"openai-chat", 0}});
    options.backend = value;
  });
  group.add("--base-url", "URL", "In place of --host and --port", store(options.base_url));
  group.add("--host", "HOST", "(127.0.0.1)", store(options.host));
  group.add("--port", "N", "(8000)", integer(options.port, 1, 65535));
  group.add("--endpoint", "PATH", "(/v1/completions, or /v1/chat/completions)", [&options](Text value) {
    const bool fits = value.ends_with("completions") && value.ends_with("chat/completions") == options.chat();
    if (!fits) fail("{} does not suit --backend {}", value, options.backend);
    options.endpoint = value.starts_with('/') ? value : "/" + value;
  });
  group.list("--header", "KEY=VALUE", "For each request. The API key is OPENAI_API_KEY",
             [&options](const Words& words) { options.headers = parse_pairs(words, '='); });
  group.add("--model", "NAME", "(the server's first)", store(options.model));
  group.add("--served-model-name", "NAME", "The name in requests (--model)", store(options.served_name));
  group.add("--tokenizer", "NAME", "A folder or a Hub id (--model)", store(options.tokenizer));
  group.add("--ready-check-timeout-sec", "N", "Wait so long for a first reply (0)", integer(options.ready_seconds, 0));
  add_hidden(parser, "--trust-remote-code!", [](Text) {});
  refuse(parser, "--insecure!", "certificates are always verified, and SSL_CERT_FILE can name their authority");
}

void add_load(FlagParser& parser, LoadOptions& options) {
  const FlagGroup group{parser, "Load"};
  group.add("--request-rate", "N", "Requests a second (inf: all at once)",
            [&options](Text value) { options.rate = parse_number(value, 1e-6, INFINITY); });
  group.add("--burstiness", "N", "The shape of the gaps: 1 is Poisson, less is burstier, inf is even (1)",
            [&options](Text value) { options.burstiness = parse_number(value, 1e-6, INFINITY); });
  group.add("--max-concurrency", "N", "The most requests open at once (all)", integer(options.concurrency, 1));
  group.add("--num-warmups", "N", "Requests before the timed ones (0)", integer(options.warmups, 0));
  group.add("--seed", "N", "For prompts and gaps. A rerun with the same one hits the prefix cache (0)",
            integer(options.dataset.seed, 0, kMostInt64));
  refuse(parser, "--ramp-up-strategy --ramp-up-start-rps --ramp-up-end-rps", "run once for each --request-rate");
  refuse(parser, "--lora-modules", "Quire has no LoRA");
}

void add_request_fields(FlagParser& parser, std::map<std::string, std::string>& fields) {
  const FlagGroup group{parser, "Requests"};
  group.add(
      "--ignore-eos", "", "Generate to the full length (only for random)",
      [&fields](Text value) { fields["ignore_eos"] = value; }, Takes::toggle);
  for (const std::string field : {"temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty",
                                  "repetition_penalty", "logprobs"}) {
    std::string name = "--" + field;
    std::ranges::replace(name, '_', '-');
    group.add(name, "N", "(the server's default)", [&fields, field](Text value) {
      fields[field] = fmt::format("{}", parse_number(value, -kMostInt, kMostInt));
    });
  }
  group.add(
      "--extra-body", "JSON", "More fields, which beat the others",
      [&fields](Text value) {
        for (auto& [key, json] : json_members(value)) fields[key] = std::move(json);
      },
      Takes::json);
}

void add_report(FlagParser& parser, ReportOptions& options) {
  const FlagGroup group{parser, "Report"};
  group.add("--percentile-metrics", "LIST",
            "Of ttft, tpot, itl, e2el, client_queue_time and e2el_including_client_queue (the first three)",
            [&options](Text value) {
              options.measures = split(value, ',');
              for (Text name : options.measures) {
                parse_choice<int>(name, {{"ttft", 0},
                                         {"tpot", 0},
                                         {"itl", 0},
                                         {"e2el", 0},
                                         {"client_queue_time", 0},
                                         {"e2el_including_client_queue", 0}});
              }
            });
  group.add("--metric-percentiles", "LIST", "With commas between them (99)", [&options](Text value) {
    options.percentiles.clear();
    for (Text percent : split(value, ',')) options.percentiles.push_back(parse_number(percent, 0, 100));
  });
  group.list("--goodput", "KEY:MS", "Also count the requests within these bounds on ttft, tpot and e2el",
             [&options](const Words& words) {
               for (const auto& [name, most] : parse_pairs(words, ':')) {
                 parse_choice<int>(name, {{"ttft", 0}, {"tpot", 0}, {"e2el", 0}});
                 options.goodput[name] = parse_number(most, 0, INFINITY);
               }
             });
  group.toggle("--save-result", "Write a JSON file (off)", options.save);
  group.toggle("--append-result", "Add a line to it (off)", options.append);
  group.toggle("--save-detailed", "With each request's times, text and error (off)", options.detailed);
  group.add("--result-dir", "FOLDER", "(the current one)", store(options.folder));
  group.add("--result-filename", "NAME", "(made of the label, the load, the model and the time)", store(options.file));
  group.add("--label", "TEXT", "Names the run (--backend)", store(options.label));
  group.list("--metadata", "KEY=VALUE", "For the file",
             [&options](const Words& words) { options.metadata = parse_pairs(words, '='); });
}

void add_offline(FlagParser& parser, OfflineOptions& options) {
  const FlagGroup group{parser, "Benchmark"};
  group.add("--n", "N", "Replies to each prompt (1)", integer(options.choices, 1));
  group.add("--output-json", "FILE", "Also write the results here", store(options.output_json));
  add_common_refusals(parser);
  refuse(parser, "--disable-detokenize!", "text is always made, on a thread of its own");
}

}  // namespace

void add_flags(FlagParser& parser, LoadOptions& options) {
  add_server(parser, options);
  add_dataset_choice(parser, options.dataset, /*serving=*/true);
  add_own_lengths(parser, options.dataset, /*serving=*/true);
  add_general_lengths(parser, options.dataset);
  add_load(parser, options);
  add_request_fields(parser, options.fields);
  add_report(parser, options.report);
  FlagGroup{parser, "Report"}.toggle("--disable-tqdm", "Show no progress (off)", options.show_progress,
                                     /*inverted=*/true);
  add_common_refusals(parser);
}

void add_flags(FlagParser& parser, LatencyOptions& options) {
  options.serve.model.enable_prefix_caching = false;  // every iteration has the same prompts
  const FlagGroup group{parser, "Benchmark"};
  group.add("--input-len", "N", "Tokens in a prompt (32)", integer(options.input_len, 1, kMostTokens));
  group.add("--output-len", "N", "Tokens in a reply (128)", integer(options.output_len, 1, kMostTokens));
  group.add("--batch-size", "N", "Prompts (8)", integer(options.batch_size, 1));
  group.add("--num-iters-warmup", "N", "Batches before the timed ones (10)", integer(options.warmups, 0));
  group.add("--num-iters", "N", "Timed batches (30)", integer(options.iterations, 1));
  add_offline(parser, options);
}

void add_flags(FlagParser& parser, ThroughputOptions& options) {
  add_offline(parser, options);
  FlagGroup{parser, "Benchmark"}.add("--num-warmups", "N", "Requests before the timed ones (0)",
                                     integer(options.warmups, 0));
  add_hidden(parser, "--backend", [](Text value) { parse_choice<int>(value, {{"vllm", 0}}); });
  add_hidden(parser, "--async-engine!", [](Text) {});  // Quire's always is
  add_dataset_choice(parser, options.dataset, /*serving=*/false);
  add_general_lengths(parser, options.dataset);
  add_own(parser, options.dataset, DatasetKind::random, "--prefix-len", "As --random-prefix-len",
          integer(options.dataset.shared_len, 0, kMostTokens));
  add_own_lengths(parser, options.dataset, /*serving=*/false);
}

}  // namespace quire::bench
