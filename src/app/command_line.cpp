#include "app/command_line.h"

#include <CLI/CLI.hpp>

#include <algorithm>
#include <cctype>
#include <functional>
#include <limits>
#include <optional>
#include <utility>

#include "app/flag_values.h"
#include "base/error.h"
#include "base/version.h"

namespace quire {
namespace {

using Text = const std::string&;
using Reader = std::function<void(Text)>;

constexpr int64_t kMostInt64 = std::numeric_limits<int64_t>::max();

void read_named(Text name, Text value, const Reader& read) {
  try {
    read(value);
  } catch (const Error& error) {
    fail("{}: {}", name, error.what());
  }
}

template <class T>
Reader store(T& target) {
  return [&target](Text value) { target = value; };
}

template <class T>
Reader integer(T& target, int64_t least, int64_t most = kMostInt) {
  return [&target, least, most](Text value) { target = parse_integer(value, least, most); };
}

template <class T>
Reader size(T& target, int64_t most = kMostInt) {
  return [&target, most](Text value) { target = parse_size(value, most); };
}

// The flags under one heading of the help.
struct Group {
  CLI::App& app;
  std::string title;

  CLI::Option* add(Text names, Text kind, Text help, const Reader& read) const {
    const std::string name = names.substr(names.rfind(',') + 1);
    const Reader named = [name, read](Text value) { read_named(name, value, read); };
    return app.add_option_function<std::string>(names, named, help)->type_name(kind)->take_last()->group(title);
  }

  // `--name` and `--no-name`.
  void toggle(Text name, Text help, bool& target) const {
    app.add_flag(fmt::format("--{0},!--no-{0}", name), target, help)->take_last()->group(title);
  }
};

void add_source(CLI::App& app, ModelSource& source) {
  const Group group{app, "Files"};
  group.add("MODEL,--model", "", "A folder, or a Hugging Face id", store(source.model))->required();
  group.add("--tokenizer", "MODEL", "Take the tokenizer and chat template from here", store(source.tokenizer));
  group.add("--revision", "NAME", "A branch, tag or commit on the Hub (main)", store(source.revision));
  group.add("--tokenizer-revision", "NAME", "The same for the tokenizer (--revision)",
            store(source.tokenizer_revision));
  group.add("--download-dir", "FOLDER", "The cache for downloads (Hugging Face's)", store(source.download_dir));
  group.add("--hf-token", "TOKEN", "For private models (HF_TOKEN, or the stored login)", store(source.hf_token))
      ->expected(0, 1);
  group.add("--hf-overrides", "JSON", "Replace keys of config.json", store(source.hf_overrides));
}

void add_numerics(CLI::App& app, ModelOptions& model) {
  using enum DType;
  using Type = std::optional<DType>;
  const Group group{app, "Device and precision"};
  group.add("--device", "NAME", "auto, cuda or cpu (auto: a GPU if there is one)", [&model](Text value) {
    model.device =
        parse_choice<Device>(value, {{"auto", Device::automatic}, {"cuda", Device::cuda}, {"cpu", Device::cpu}});
  });
  group.add("--dtype", "TYPE", "auto, bfloat16, float16 or float32 (auto)", [&model](Text value) {
    model.dtype = parse_choice<Type>(
        value, {{"auto", {}}, {"bfloat16", bf16}, {"float16", f16}, {"half", f16}, {"float32", f32}, {"float", f32}});
  });
  group.add("-q,--quantization", "NAME", "fp8 quantizes a 16-bit checkpoint at load (none: as stored)",
            [&model](Text value) {
              model.quantization = parse_choice<std::string_view>(
                  value == "None" ? "none" : value,
                  {{"none", ""}, {"fp8", "fp8"}, {"compressed-tensors", "compressed-tensors"}});
            });
  group.add("--kv-cache-dtype", "TYPE", "auto, fp8, bfloat16 or float16 (auto)", [&model](Text value) {
    model.kv_cache_dtype = parse_choice<Type>(
        value, {{"auto", {}}, {"fp8", e4m3}, {"fp8_e4m3", e4m3}, {"bfloat16", bf16}, {"float16", f16}});
  });
  group.toggle("enforce-eager", "Use no CUDA graphs (off)", model.enforce_eager);
}

void add_capacity(CLI::App& app, ModelOptions& model) {
  const Group memory{app, "Memory"};
  memory.add("--max-model-len", "SIZE", "Prompt plus output; auto is the most that fits", [&model](Text value) {
    model.max_model_len = value == "auto" || value == "-1" ? ModelOptions::kLongestThatFits : parse_size(value);
  });
  memory.add("--gpu-memory-utilization", "SHARE", "The share of the GPU's memory to use, up to 1",
             [&model](Text value) { model.gpu_memory_utilization = parse_share(value); });
  memory.add("--kv-cache-memory-bytes", "SIZE", "The cache's size in bytes",
             size(model.kv_cache_memory_bytes, kMostInt64));
  memory.add("--num-gpu-blocks-override", "N", "The cache's size in blocks", integer(model.num_gpu_blocks_override, 1));
  memory.add("--block-size", "N", "Tokens in a cache block", integer(model.block_size, 1));

  const Group steps{app, "Scheduling"};
  steps.add("--max-num-seqs", "N", "The most sequences in a step", integer(model.max_num_seqs, 1));
  steps.add("--max-num-batched-tokens", "SIZE", "The most tokens in a step", size(model.max_num_batched_tokens));
  steps.toggle("enable-prefix-caching", "Reuse the cache of an earlier prompt (on)", model.enable_prefix_caching);
  steps.toggle("enable-chunked-prefill", "Split long prompts over steps (on)", model.enable_chunked_prefill);
  steps.toggle("async-scheduling", "Plan a step while the last one runs (on)", model.async_scheduling);
}

void add_model(CLI::App& app, ModelSource& source, ModelOptions& model) {
  add_source(app, source);
  add_numerics(app, model);
  add_capacity(app, model);
  app.footer(
      "A SIZE may end in k, m, g or t (powers of 1000) or in K, M, G or T (powers of 1024).\n"
      "Other vLLM flags are accepted with a notice if they change nothing, and refused by name otherwise.");
}

// vLLM has two ways to turn the access log off.
struct AccessLog {
  bool disabled = false;
  bool level_hides_it = false;
};

void add_serve(CLI::App& app, ServeOptions& options, AccessLog& access_log) {
  ServerConfig& server = options.server;
  const Group http{app, "Server"};
  http.add("--host", "ADDRESS", "Listen on this address only (all)", store(server.host));
  http.add("--port", "N", "0 picks a free port (8000)", integer(server.port, 0, 65535));
  const std::function set_names = [&server](const std::vector<std::string>& names) { server.model_names = names; };
  app.add_option_function("--served-model-name", set_names, "The names that requests may use (MODEL)")
      ->type_name("NAME")
      ->trigger_on_parse()
      ->group(http.title);
  http.toggle("enable-prompt-tokens-details", "Report cached tokens in usage (off)",
              server.reply.prompt_tokens_details);
  http.toggle("disable-uvicorn-access-log", "Log no line for each request (off)", access_log.disabled);
  http.add("--uvicorn-log-level", "LEVEL", "warning and above log no line for each request", [&access_log](Text value) {
    access_log.level_hides_it = parse_choice<bool>(
        value,
        {{"trace", false}, {"debug", false}, {"info", false}, {"warning", true}, {"error", true}, {"critical", true}});
  });

  const Group generation{app, "Generation"};
  generation.add("--seed", "N", "For requests that bring none (0)", integer(options.seed, 0, kMostInt64));
  generation.add("--max-logprobs", "N", "The most that a request may ask for (20)",
                 integer(options.model.max_logprobs, -1));
  generation.add("--generation-config", "SOURCE", "Sampling defaults: auto (the model's), vllm (none) or a folder",
                 store(options.generation_config));
  generation.add("--override-generation-config", "JSON", "Replace sampling defaults",
                 store(options.override_generation_config));
  generation.add("--chat-template", "TEMPLATE", "A Jinja file, or its text (the model's)",
                 store(options.chat_template));
  add_model(app, options.source, options.model);
}

void add_perplexity(CLI::App& app, PerplexityOptions& options, std::optional<std::string>& compare) {
  PerplexityRun& run = options.first;
  const Group group{app, "Scoring"};
  group.add("--window", "SIZE", "Tokens in each window (1024)", [&options](Text value) {
    options.window = static_cast<int>(parse_size(value));
    if (options.window < 2) fail("a window needs at least 2 tokens");
  });
  group.add("--max-tokens", "SIZE", "Use only so many of the file's tokens (all)", [&options](Text value) {
    options.max_tokens = parse_size(value, kMostInt64);
    if (options.max_tokens < 2) fail("scoring needs at least 2 tokens");
  });
  group.add("--mode", "MODE", "prefill, or decode for one token a step (prefill)", [&run](Text value) {
    run.mode = parse_choice<ScoringMode>(value, {{"prefill", ScoringMode::prefill}, {"decode", ScoringMode::decode}});
  });
  group.add("--batch-size", "N", "Windows that run together (1)", integer(run.batch_size, 1));
  group.add("--save-logits", "OUT.npy", "Write float32 logits, [positions, vocabulary]", store(run.save_logits));
  group.add("--compare", "FLAGS", "Run again with these flags added, and report the difference", store(compare));
  group.toggle("json", "Print one JSON object (off)", options.json);
  add_model(app, run.source, run.model);
  group.add("FILE", "", "A text in UTF-8", store(options.file))->required();
}

// Reads the flags alone. The value of --compare is left in `compare`.
Command parse_flags(const std::vector<std::string>& words, std::optional<std::string>& compare) {
  Command command;
  std::vector<std::string> rest = sift_flags(words, command.notices);

  CLI::App app("Quire serves large language models over the OpenAI API.", "quire");
  app.set_version_flag("-v,--version", fmt::format("quire {}", version()));
  app.require_subcommand(0, 1);
  app.allow_extras();
  app.get_formatter()->column_width(40);
  app.get_formatter()->right_column_width(76);
  app.get_formatter()->footer_paragraph_width(116);
  app.get_formatter()->enable_default_flag_values(false);
  ServeOptions serve;
  AccessLog access_log;
  CLI::App& serve_app = *app.add_subcommand("serve", "Serve a model over HTTP");
  add_serve(serve_app, serve, access_log);
  PerplexityOptions perplexity;
  CLI::App& perplexity_app = *app.add_subcommand("perplexity", "Score a text, or compare two configurations on it");
  add_perplexity(perplexity_app, perplexity, compare);

  try {
    std::ranges::reverse(rest);  // CLI11 takes words from the back
    app.parse(rest);
  } catch (const CLI::CallForHelp&) {
    return {.action = app.help()};
  } catch (const CLI::CallForVersion&) {
    return {.action = app.version() + "\n"};
  } catch (const CLI::ParseError& error) {
    fail("{}; see --help", error.what());
  }

  const bool chosen = serve_app.parsed() || perplexity_app.parsed();
  std::vector<std::string> extras = app.remaining(/*recurse=*/true);
  std::erase(extras, "--");
  if (!extras.empty()) {
    const std::string& word = extras.front();
    if (word.starts_with('-')) fail("unknown flag {}; see --help", word.substr(0, word.find('=')));
    if (chosen) fail("unexpected argument '{}'; see --help", word);
    fail("unknown command '{}'; the commands are serve and perplexity", word);
  }
  if (!chosen) fail("name a command, serve or perplexity; see --help");

  serve.server.model = serve.source.model;
  serve.server.access_log = !access_log.disabled && !access_log.level_hides_it;
  if (serve_app.parsed()) command.action = std::move(serve);
  if (perplexity_app.parsed()) command.action = std::move(perplexity);
  return command;
}

// The second run is what the same command line gives with `flags` after it.
void add_second_run(Command& command, std::vector<std::string> words, Text flags) {
  const std::vector<std::string> added = split_words(flags);
  words.insert(std::ranges::find(words, "--"), added.begin(), added.end());
  std::optional<std::string> compare;
  Command again = parse_flags(words, compare);
  auto& options = std::get<PerplexityOptions>(command.action);
  auto* second = std::get_if<PerplexityOptions>(&again.action);
  if (!second || compare != flags || second->window != options.window || second->max_tokens != options.max_tokens ||
      second->json != options.json) {
    fail("it cannot hold --window, --max-tokens, --json, --help or --compare, which are for both runs");
  }
  const auto full = [](const std::filesystem::path& path) { return weakly_canonical("." / path); };
  if (full(second->first.save_logits) == full(options.first.save_logits)) second->first.save_logits.clear();
  options.second = std::move(second->first);
  command.notices = std::move(again.notices);
}

void read_environment(Command& command, Environment environment) {
  const auto take = [&](Text name, const Reader& read) {
    const auto entry = environment.extract(name);
    if (entry && !entry.mapped().empty()) read_named(name, entry.mapped(), read);
  };
  const auto upper = [](std::string text) {
    std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::toupper(c); });
    return text;
  };
  auto* const serve = std::get_if<ServeOptions>(&command.action);
  auto* const perplexity = std::get_if<PerplexityOptions>(&command.action);

  take("VLLM_LOGGING_LEVEL", [&](Text value) {
    using enum log::Level;
    command.log_level = parse_choice<log::Level>(
        upper(value), {{"DEBUG", debug}, {"INFO", info}, {"WARNING", warning}, {"ERROR", error}, {"CRITICAL", error}});
  });
  take("VLLM_ALLOW_LONG_MAX_MODEL_LEN", [&](Text value) {
    const bool allow = parse_choice<bool>(upper(value), {{"0", false}, {"1", true}, {"FALSE", false}, {"TRUE", true}});
    (serve ? serve->model : perplexity->first.model).allow_long_max_model_len = allow;
    if (perplexity && perplexity->second) perplexity->second->model.allow_long_max_model_len = allow;
  });
  take("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", [&](Text value) {
    if (serve) serve->server.keep_alive_seconds = static_cast<int>(parse_integer(value, 1));
  });
  sift_environment(environment, /*serving=*/serve != nullptr, command.notices);
}

}  // namespace

Command parse_command_line(const std::vector<std::string>& words, Environment environment) {
  std::optional<std::string> compare;
  Command command = parse_flags(words, compare);
  if (std::holds_alternative<std::string>(command.action)) return command;
  if (compare) read_named("--compare", *compare, [&](Text flags) { add_second_run(command, words, flags); });
  read_environment(command, std::move(environment));
  return command;
}

}  // namespace quire
