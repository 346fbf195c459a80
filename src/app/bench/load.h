#pragma once

#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "app/bench/dataset.h"

// `bench serve`: puts any OpenAI-compatible server under load.
namespace quire::bench {

using KeyValues = std::vector<std::pair<std::string, std::string>>;

struct ReportOptions {
  std::vector<std::string> measures{"ttft", "tpot", "itl"};
  std::vector<double> percentiles{99};
  std::map<std::string, double> goodput;  // the most milliseconds, by measure
  bool save = false;
  bool append = false;
  bool detailed = false;
  std::string folder;
  std::string file;
  std::optional<std::string> label;
  KeyValues metadata;
};

struct LoadOptions {
  std::string backend = "openai";
  std::string base_url;  // beats the next two
  std::string host = "127.0.0.1";
  int port = 8000;
  std::string endpoint;  // empty is the back end's
  std::string api_key;
  KeyValues headers;
  int ready_seconds = 0;
  std::string model;        // empty is the server's first
  std::string served_name;  // empty is `model`, as is the next
  std::string tokenizer;

  DatasetOptions dataset;
  std::map<std::string, std::string> fields;  // more for each request, as JSON
  double rate = INFINITY;                     // requests a second
  double burstiness = 1;
  std::optional<int> concurrency;
  int warmups = 0;
  bool show_progress = true;
  ReportOptions report;

  bool chat() const { return backend == "openai-chat"; }
};

// Throws Error, after the report, if no request succeeded.
void run(LoadOptions options);

}  // namespace quire::bench
