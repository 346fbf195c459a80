// Runs the tokenizer on many cases, for test_tokenizer.py. Each line of input is a JSON request, and gets one line
// back.

#include <nlohmann/json.hpp>

#include <ctime>
#include <iostream>
#include <thread>

#include "base/error.h"
#include "text/detokenizer.h"
#include "text/tokenizer.h"

namespace {

using Json = nlohmann::json;
using Ids = std::vector<int32_t>;
using quire::Tokenizer;

Json or_null(std::optional<int32_t> id) { return id ? Json(*id) : Json(); }

Json answer(const Json& request, std::optional<Tokenizer>& tokenizer) {
  if (request.contains("load")) {
    tokenizer.emplace(request["load"].get<std::string>());
    return {{"size", tokenizer->vocab_size()},
            {"bos", or_null(tokenizer->bos_id())},
            {"eos", or_null(tokenizer->eos_id())}};
  }
  if (!tokenizer) quire::fail("no tokenizer is loaded");
  if (request.contains("encode")) return tokenizer->encode(request["encode"].get<std::string>(), request.at("special"));
  if (request.contains("encode_bytes")) {
    const Ids bytes = request["encode_bytes"];
    return tokenizer->encode(std::string(bytes.begin(), bytes.end()), false);
  }
  if (request.contains("encode_on_threads")) {
    const std::string text = request["encode_on_threads"];
    std::vector<Ids> results(4);
    std::vector<std::thread> threads;
    threads.reserve(results.size());
    for (Ids& ids : results) threads.emplace_back([&] { ids = tokenizer->encode(text, false); });
    for (std::thread& thread : threads) thread.join();
    return results;
  }
  if (request.contains("bytes")) {
    const std::string_view bytes = tokenizer->bytes(request["bytes"]);
    return std::vector<uint8_t>(bytes.begin(), bytes.end());
  }
  if (request.contains("decode")) return tokenizer->decode(request["decode"].get<Ids>(), request.at("skip"));

  quire::Detokenizer detokenizer(*tokenizer, request.at("prompt").get<Ids>(), request.at("skip"));
  Json pieces;
  for (const Json& id : request.at("stream")) pieces.push_back(detokenizer.add(id));
  pieces.push_back(detokenizer.flush());
  return pieces;
}

}  // namespace

int main() {
  std::ios::sync_with_stdio(false);
  std::optional<Tokenizer> tokenizer;
  for (std::string line; std::getline(std::cin, line);) {
    const Json request = Json::parse(line);
    Json reply;
    const std::clock_t start = std::clock();
    try {
      reply["result"] = answer(request, tokenizer);
    } catch (const quire::Error& error) {
      reply["error"] = error.what();
    }
    reply["cpu_seconds"] = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
    std::cout << reply.dump() << '\n';  // throws if a string is not valid UTF-8
  }
}
