#include <algorithm>

#include "app/flags.h"
#include "app/json_values.h"
#include "text/parsers/output_parser.h"

namespace quire {
namespace {

Reader one_of(std::string& target, std::string_view choices) {
  return [&target, choices](Text value) {
    if (std::ranges::count(split(choices, ' '), value) == 0) {
      fail("'{}' is not supported; the choices are {}", value, choices);
    }
    target = value;
  };
}

Reader parser_name(std::string& target, void (*check)(std::string_view)) {
  return [&target, check](Text value) {
    if (value.empty()) return;
    check(value);
    target = value;
  };
}

Reader boolean(bool& target) {
  return [&target](Text value) { target = parse_switch(value); };
}

Reader texts(Words& target) {
  return [&target](Text value) { target = json_texts(value); };
}

void add_sampling(FlagParser& parser, ServeOptions& options) {
  const FlagGroup group{parser, "Sampling"};
  group.add("--seed", "N", "For requests that bring none (0)", integer(options.frontend.seed, 0, kMostInt64));
  group.add("--generation-config", "SOURCE", "Sampling defaults: auto (the model's), vllm (none) or a folder",
            store(options.generation_config));
  group.add("--override-generation-config", "JSON", "Replace sampling defaults",
            object(options.override_generation_config), Takes::json);
  group.add("--max-logprobs", "N", "The most that a request may ask for (20)", integer(options.model.max_logprobs, -1));
  group.add("--logprobs-mode", "MODE", "raw_logprobs, raw_logits, processed_logprobs or processed_logits (the first)",
            [&options](Text value) {
              using enum LogprobsMode;
              options.model.logprobs_mode =
                  parse_choice<LogprobsMode>(value, {{"raw_logprobs", raw_logprobs},
                                                     {"raw_logits", raw_logits},
                                                     {"processed_logprobs", processed_logprobs},
                                                     {"processed_logits", processed_logits}});
            });
  FlagGroup{parser, "Scheduling"}.add(
      "--scheduling-policy", "POLICY", "fcfs, or priority for the lowest value first (fcfs)", [&options](Text value) {
        using enum SchedulingPolicy;
        options.frontend.engine.policy =
            parse_choice<SchedulingPolicy>(value, {{"fcfs", fcfs}, {"priority", priority}});
      });
}

void add_chat(FlagParser& parser, ServeOptions& options) {
  ChatConfig& chat = options.frontend.chat;
  const FlagGroup group{parser, "Chat templates"};
  group.add("--chat-template", "TEMPLATE", "A Jinja file, or its text (the model's)", [&options](Text value) {
    if (!value.empty()) options.chat_template = value;
  });
  group.add("--chat-template-content-format", "FORMAT",
            "How a message's content reaches the template: auto, string or openai (auto)",
            one_of(chat.content_format, "auto string openai"));
  group.add("--default-chat-template-kwargs", "JSON", "Template variables that a request may replace",
            object(chat.default_template_kwargs), Takes::json);
  group.toggle("--trust-request-chat-template", "Let a request bring its own template (off)",
               chat.trust_request_chat_template);
}

void add_parsers(FlagParser& parser, FrontendConfig& frontend) {
  ChatConfig& chat = frontend.chat;
  StructuredOutputsConfig& structured = frontend.structured_outputs;
  const Reader reasoning_parser = parser_name(chat.reasoning_parser, check_reasoning_parser);
  const FlagGroup group{parser, "Tools, reasoning and structured outputs"};
  group.add("--tool-call-parser", "NAME", "How the model writes tool calls, such as hermes",
            parser_name(chat.tool_call_parser, check_tool_parser));
  group.add(
      "--enable-auto-tool-choice", "", "Let the model decide when to call a tool (off)",
      [&chat](Text value) {
        chat.enable_auto_tool_choice = value == "true";
        if (chat.enable_auto_tool_choice && chat.tool_call_parser.empty()) fail("it needs --tool-call-parser");
      },
      Takes::toggle);
  group.add("--tool-strict-level", "LEVEL", "What a grammar enforces in calls: auto, function or parameter (auto)",
            one_of(chat.tool_strict_level, "auto function parameter"));
  group.toggle("--exclude-tools-when-tool-choice-none", "Keep tools out of the prompt if none may be called (off)",
               chat.exclude_tools_when_tool_choice_none);
  group.add(
      "--reasoning-config", "JSON", "reasoning_start_str and reasoning_end_str, for a thinking budget",
      [&chat, reasoning_parser](Text value) {
        read_members(value, {{"reasoning_parser", reasoning_parser},
                             {"reasoning_start_str", store(chat.reasoning_start)},
                             {"reasoning_end_str", store(chat.reasoning_end)}});
      },
      Takes::json);
  group.add(
      "--structured-outputs-config", "JSON",
      "disable_any_whitespace, disable_additional_properties, enable_in_reasoning",
      [&parser, &structured, reasoning_parser](Text value) {
        const Reader backend = [&parser](Text) {
          parser.notice("The backend in --structured-outputs-config has no effect: Quire always uses xgrammar");
        };
        read_members(value, {{"backend", backend},
                             {"disable_any_whitespace", boolean(structured.disable_any_whitespace)},
                             {"disable_additional_properties", boolean(structured.disable_additional_properties)},
                             {"enable_in_reasoning", boolean(structured.enable_in_reasoning)},
                             {"reasoning_parser", reasoning_parser}});
      },
      Takes::json);
  group.add("--reasoning-parser", "NAME", "How the model marks its reasoning, such as qwen3", reasoning_parser);
  const FlagGroup older{parser, ""};
  older.toggle("--guided-decoding-disable-any-whitespace", "", structured.disable_any_whitespace);
  older.toggle("--guided-decoding-disable-additional-properties", "", structured.disable_additional_properties);
}

void add_replies(FlagParser& parser, ServeOptions& options) {
  ReplyConfig& reply = options.server.reply;
  const FlagGroup group{parser, "Replies"};
  group.list("--served-model-name", "NAME", "The names that requests may use; replies use the first (MODEL)",
             [&options](const Words& names) {
               options.server.model_names = names;
               std::erase(options.server.model_names, "");
             });
  group.add("--response-role", "ROLE", "The role of a chat reply (assistant)", store(reply.response_role));
  group.toggle("--enable-prompt-tokens-details", "Report cached tokens in usage (off)", reply.prompt_tokens_details);
  group.toggle("--enable-force-include-usage", "Report usage in every chunk of a stream (off)",
               reply.force_include_usage);
  group.toggle("--return-tokens-as-token-ids", "Write the tokens of logprobs as token_id:N (off)",
               reply.return_tokens_as_token_ids);
  group.add("--stream-interval", "N", "Tokens to gather into one chunk (1)",
            integer(options.frontend.stream_interval, 1));

  const FlagGroup logs{parser, "Logs"};
  logs.toggle("--enable-log-requests", "Log each request; at the debug level, with its prompt (off)",
              options.frontend.log_requests);
  logs.toggle("--enable-log-outputs", "Log each finished output (off)", options.frontend.log_outputs);
  logs.add("--max-log-len", "N", "The most characters of a prompt or an output in the log (all)",
           integer(options.frontend.max_log_len, 0));
  logs.toggle("--disable-log-stats", "Log no periodic throughput line (off)", options.server.log_stats,
              /*inverted=*/true);
}

void add_listener(FlagParser& parser, ServerConfig& server) {
  const FlagGroup group{parser, "Listener"};
  group.add("--host", "ADDRESS", "Listen on this address only (all)", store(server.host));
  group.add("--port", "N", "0 picks a free port (8000)", integer(server.port, 0, 65535));
  group.add("--uds", "PATH", "Listen on a Unix socket instead", store(server.uds));
  group.add("--root-path", "PATH", "A prefix that a proxy leaves on the routes", store(server.root_path));
  group.add("--shutdown-timeout", "SECONDS", "How long open requests may go on after SIGTERM (0)",
            integer(server.shutdown_timeout_seconds, 0));
  group.add("--h11-max-header-count", "N", "The most headers in a request (256)",
            integer(server.limits.header_count, 1));
  group.add("--h11-max-incomplete-event-size", "SIZE", "The most bytes in a request's headers (64K)",
            size(server.limits.header_bytes));
}

void add_access(FlagParser& parser, ServerConfig& server) {
  const FlagGroup group{parser, "Access"};
  group.list("--api-key", "KEY", "Requests must bring one of these (VLLM_API_KEY)", [&server](const Words& keys) {
    // It is what an unset shell variable gives, and the server would be open to all.
    if (std::ranges::count(keys, "") > 0) fail("a key cannot be empty; leave the flag out to serve without one");
    server.api_keys = keys;
  });
  group.add("--ssl-certfile", "FILE", "Serve HTTPS with this certificate", store(server.tls.certfile));
  group.add("--ssl-keyfile", "FILE", "The certificate's private key", store(server.tls.keyfile));
  group.add("--ssl-ca-certs", "FILE", "Who may sign clients' certificates", store(server.tls.ca_certs));
  group.add("--ssl-cert-reqs", "N", "A client's certificate is 0: not asked for, 1: optional, 2: required (0)",
            integer(server.tls.cert_reqs, 0, 2));
  group.add("--ssl-ciphers", "LIST", "OpenSSL's cipher list, for TLS 1.2", store(server.tls.ciphers));
  group.add("--allowed-origins", "JSON", "The web pages that a browser lets call the server ([])",
            texts(server.cors.origins), Takes::json);
  group.add("--allowed-methods", "JSON", R"(The methods that they may use (["*"]))", texts(server.cors.methods),
            Takes::json);
  group.add("--allowed-headers", "JSON", R"(The headers that they may send (["*"]))", texts(server.cors.headers),
            Takes::json);
  group.toggle("--allow-credentials", "Let them send cookies (off)", server.cors.credentials);
}

}  // namespace

void add_generation_flags(FlagParser& parser, ServeOptions& options) {
  add_sampling(parser, options);
  add_chat(parser, options);
  add_parsers(parser, options.frontend);
  add_replies(parser, options);
}

void add_server_flags(FlagParser& parser, ServeOptions& options) {
  ServerConfig& server = options.server;
  add_listener(parser, server);
  add_access(parser, server);

  EngineConfig& engine = options.frontend.engine;
  const FlagGroup queue{parser, "Scheduling"};
  queue.add("--max-num-queued-reqs", "N", "Answer 503 beyond so many open requests (64K)",
            integer(engine.max_num_queued_reqs, 1));
  queue.add("--max-num-queued-tokens", "SIZE", "Answer 503 beyond so many waiting prompt tokens (128M)",
            size(engine.max_num_queued_tokens, kMostInt64));
  FlagGroup{parser, "Replies"}.toggle("--enable-request-id-headers", "Send X-Request-Id with each reply (off)",
                                      server.request_id_headers);

  const FlagGroup logs{parser, "Logs"};
  logs.toggle("--disable-uvicorn-access-log", "Log no line for each HTTP request (off)", server.access_log,
              /*inverted=*/true);
  logs.add("--uvicorn-log-level", "LEVEL", "warning and above do the same", [&server](Text value) {
    server.access_log &= parse_choice<bool>(
        value,
        {{"trace", true}, {"debug", true}, {"info", true}, {"warning", false}, {"error", false}, {"critical", false}});
  });
  logs.add("--disable-access-log-for-endpoints", "PATHS", "Log no line for these, as in /health,/metrics",
           [&server](std::string paths) {
             std::erase(paths, ' ');
             server.unlogged_paths = split(paths, ',');
           });
}

}  // namespace quire
