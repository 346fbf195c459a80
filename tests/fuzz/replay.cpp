// Usage: fuzz_NAME_test SEED_FOLDER DICTIONARY RUNS
//
// Stands in for libFuzzer: gives a target its seeds, then RUNS mutations of them, the same ones every time.

#include <algorithm>
#include <iostream>
#include <iterator>
#include <random>
#include <vector>

#include "fuzz/target.h"

namespace {

using Texts = std::vector<std::string>;

Texts read_seeds(const char* folder) {
  Texts seeds;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    std::ifstream file(entry.path(), std::ios::binary);
    seeds.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
  }
  std::ranges::sort(seeds);
  return seeds;
}

// One quoted word a line, with the escapes \\, \" and \xNN.
Texts read_dictionary(const char* path) {
  Texts words;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::string& word = words.emplace_back();
    for (size_t i = 1; i + 1 < line.size(); ++i) {
      const bool escaped = line[i] == '\\';
      i += escaped;
      if (escaped && line[i] == 'x') {
        word += static_cast<char>(std::stoi(line.substr(i + 1, 2), nullptr, 16));
        i += 2;
      } else {
        word += line[i];
      }
    }
  }
  return words;
}

void mutate(std::string& input, const Texts& seeds, const Texts& words, std::mt19937& random) {
  const size_t at = random() % (input.size() + 1), length = random() % 8;
  const std::string& other = seeds[random() % seeds.size()];
  switch (random() % 5) {
    case 0: input.erase(at, length); break;
    case 1: input.replace(at, 1, 1, static_cast<char>(random())); break;
    case 2: input.insert(at, other, random() % other.size(), 8 * length); break;
    case 3: input.insert(at, words[random() % words.size()]); break;
    default: input.replace(at, length, words[random() % words.size()]);
  }
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 4) return 2;
  std::string input;
  try {
    const Texts seeds = read_seeds(arguments[1]), words = read_dictionary(arguments[2]);
    if (seeds.empty() || words.empty()) return 2;
    std::mt19937 random(1);
    for (size_t run = 0; run < seeds.size() + std::stoul(arguments[3]); ++run) {
      input = seeds[run % seeds.size()];
      for (size_t left = run < seeds.size() ? 0 : 1 + random() % 3; left > 0; --left)
        mutate(input, seeds, words, random);
      const std::vector<uint8_t> exact(input.begin(), input.end());  // so that ASan sees a read past the end
      LLVMFuzzerTestOneInput(exact.data(), exact.size());
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\nThe input:\n" << input << '\n';
    return 1;
  }
}
