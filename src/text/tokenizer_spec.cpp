#include "text/tokenizer_spec.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <map>
#include <span>

#include "base/error.h"
#include "text/tokenizer_class.h"
#include "text/tokenizer_reader.h"

namespace quire::text {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Split = PreTokenizer::Split;
using Behavior = Split::Behavior;

// What ByteLevel splits by, as GPT-2 did.
constexpr std::string_view kByteLevelWords =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

std::string read_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file || !fs::is_regular_file(path)) fail("{} is missing or cannot be read", path.filename().string());
  std::string content(fs::file_size(path), '\0');
  file.read(content.data(), static_cast<std::streamsize>(content.size()));
  return content;
}

// Indentation is over half of a large tokenizer.json, and slow to parse. No JSON string holds a raw line break.
std::string without_indentation(std::string json) {
  char* kept = json.data();
  for (const char *at = kept, *end = at + json.size(); at != end;) {
    *kept++ = *at++;
    if (at[-1] != '\n') continue;
    while (at != end && *at == ' ') ++at;
  }
  json.resize(kept - json.data());
  return json;
}

// Null if it is absent.
const Json& member(const Json& object, const std::string& key) {
  static const Json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

bool flag(const Json& object, const std::string& key, bool otherwise = false) {
  const Json& value = member(object, key);
  if (!value.is_null() && !value.is_boolean()) fail("{} must be true or false", key);
  return value.is_null() ? otherwise : value.get<bool>();
}

std::string string_at(const Json& object, const std::string& key, const char* otherwise = nullptr) {
  const Json& value = member(object, key);
  if (value.is_null() && otherwise != nullptr) return otherwise;
  if (!value.is_string()) fail("{} must be a string", key);
  return value.get<std::string>();
}

// Visits the steps of a part, with every Sequence flattened.
void for_each_step(const Json& part, const std::string& list,
                   FunctionRef<void(const std::string& type, const Json& step)> visit) {
  if (part.is_null()) return;
  const std::string type = string_at(part, "type");
  if (type != "Sequence") return visit(type, part);
  for (const Json& step : part.at(list)) for_each_step(step, list, visit);
}

Pattern read_pattern(const Json& step) {
  const Json& pattern = step.at("pattern");
  return pattern.contains("Regex") ? Pattern::regex(string_at(pattern, "Regex"))
                                   : Pattern::literal(string_at(pattern, "String"));
}

Behavior read_behavior(const Json& step) {
  const std::string name = string_at(step, "behavior", "Isolated");
  if (name == "Removed") return Behavior::removed;
  if (name == "Isolated") return Behavior::isolated;
  if (name == "MergedWithPrevious") return Behavior::merged_with_previous;
  if (name == "MergedWithNext") return Behavior::merged_with_next;
  if (name == "Contiguous") return Behavior::contiguous;
  fail("the split behavior {} is not supported", name);
}

std::string read_prepend_scheme(const Json& metaspace) {
  std::string scheme = string_at(metaspace, "prepend_scheme", "always");
  if (scheme != "always" && scheme != "first" && scheme != "never") fail("prepend_scheme {} is not supported", scheme);
  return flag(metaspace, "add_prefix_space", true) ? scheme : "never";
}

void read_model(const Json& model, BpeSpec& spec) {
  if (!model.is_object()) fail("tokenizer.json has no model");
  // Older files do not name the type.
  const char* by_shape = model.contains("merges")                     ? "BPE"
                         : member(model, "vocab").is_array()          ? "Unigram"
                         : model.contains("max_input_chars_per_word") ? "WordPiece"
                                                                      : "WordLevel";
  const std::string type = string_at(model, "type", by_shape);
  if (type != "BPE") fail("the model {} is not supported, only BPE", type);
  if (!member(model, "vocab").is_object() || !member(model, "merges").is_array()) fail("BPE needs vocab and merges");
  if (const Json& dropout = member(model, "dropout"); !dropout.is_null() && dropout != 0) {
    fail("BPE dropout is not supported");
  }
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!string_at(model, affix, "").empty()) fail("BPE with {} is not supported", affix);
  }
  if (!member(model, "unk_token").is_null()) spec.unknown_token = string_at(model, "unk_token");
  spec.fuse_unknown = flag(model, "fuse_unk");
  spec.byte_fallback = flag(model, "byte_fallback");
  spec.ignore_merges = flag(model, "ignore_merges");
}

Normalizer read_normalizer(const Json& part) {
  const std::map<std::string, NormalForm> forms{
      {"NFC", NormalForm::nfc}, {"NFD", NormalForm::nfd}, {"NFKC", NormalForm::nfkc}, {"NFKD", NormalForm::nfkd}};
  Normalizer normalizer;
  auto& steps = normalizer.steps;
  for_each_step(part, "normalizers", [&](const std::string& type, const Json& step) {
    if (forms.contains(type)) {
      steps.emplace_back(forms.at(type));
    } else if (type == "Lowercase") {
      steps.emplace_back(Normalizer::LowerCase{});
    } else if (type == "Prepend") {
      steps.emplace_back(Normalizer::Prepend{string_at(step, "prepend")});
    } else if (type == "Replace") {
      steps.emplace_back(Normalizer::Replace{read_pattern(step), string_at(step, "content")});
    } else if (type == "Strip") {
      steps.emplace_back(Normalizer::Strip{flag(step, "strip_left"), flag(step, "strip_right")});
    } else {
      fail("the normalizer {} is not supported", type);
    }
  });
  return normalizer;
}

Pattern any_of(std::u32string_view characters) {
  std::string members;
  for (const char32_t character : characters) members += fmt::format("\\x{{{:X}}}", uint32_t{character});
  return Pattern::regex("[" + members + "]");
}

PreTokenizer read_pre_tokenizer(const Json& part) {
  PreTokenizer pre_tokenizer;
  auto& steps = pre_tokenizer.steps;
  const auto split = [&](Pattern delimiter, Behavior behavior, bool invert = false) {
    steps.emplace_back(Split{std::move(delimiter), behavior, invert});
  };
  for_each_step(part, "pretokenizers", [&](const std::string& type, const Json& step) {
    if (type == "ByteLevel") {
      if (flag(step, "add_prefix_space", true)) steps.emplace_back(PreTokenizer::EnsurePrefix{" "});
      if (flag(step, "use_regex", true)) split(Pattern::regex(kByteLevelWords), Behavior::isolated);
      steps.emplace_back(PreTokenizer::SpellBytes{});
    } else if (type == "Metaspace") {
      const std::string space = string_at(step, "replacement"), scheme = read_prepend_scheme(step);
      steps.emplace_back(PreTokenizer::ReplaceSpaces{space});
      if (scheme != "never") steps.emplace_back(PreTokenizer::EnsurePrefix{space, scheme == "first"});
      if (flag(step, "split", true)) split(Pattern::literal(space), Behavior::merged_with_next);
    } else if (type == "Split") {
      split(read_pattern(step), read_behavior(step), flag(step, "invert"));
    } else if (type == "Digits") {
      split(Pattern::regex(R"(\p{N})"), flag(step, "individual_digits") ? Behavior::isolated : Behavior::contiguous);
    } else if (type == "Punctuation") {
      split(any_of(punctuation_characters()), read_behavior(step));
    } else if (type == "Whitespace") {
      split(Pattern::regex(fmt::format(R"([{0}]+|[^{0}\s]+)", kWordCharacters)), Behavior::removed, true);
    } else if (type == "WhitespaceSplit") {
      split(Pattern::regex(R"(\s)"), Behavior::removed);
    } else if (type == "CharDelimiterSplit") {
      split(Pattern::literal(string_at(step, "delimiter")), Behavior::removed);
    } else {
      fail("the pre-tokenizer {} is not supported", type);
    }
  });
  return pre_tokenizer;
}

void read_post_processor(const Json& part, TokenizerSpec& spec) {
  for_each_step(part, "processors", [&](const std::string& type, const Json& step) {
    if (type == "ByteLevel") return;  // it changes only offsets
    if (!spec.prefix.empty() || !spec.suffix.empty()) fail("a second post-processor that adds tokens is not supported");
    if (type == "BertProcessing" || type == "RobertaProcessing") {
      spec.prefix = {step.at("cls").at(1).get<int32_t>()};
      spec.suffix = {step.at("sep").at(1).get<int32_t>()};
    } else if (type == "TemplateProcessing") {
      int texts = 0;
      for (const Json& piece : step.at("single")) {
        if (piece.contains("Sequence")) {
          ++texts;
          continue;
        }
        for (const Json& id : step.at("special_tokens").at(string_at(piece.at("SpecialToken"), "id")).at("ids")) {
          (texts == 0 ? spec.prefix : spec.suffix).push_back(id.get<int32_t>());
        }
      }
      if (texts != 1) fail("TemplateProcessing that holds the text {} times is not supported", texts);
    } else {
      fail("the post-processor {} is not supported", type);
    }
  });
}

DecoderSpec read_decoder(const Json& part) {
  using Spelling = DecoderSpec::Spelling;
  DecoderSpec spec;
  if (part.is_null()) spec.spelling = Spelling::spaced;
  bool joined = false;
  for_each_step(part, "decoders", [&](const std::string& type, const Json& step) {
    const bool on_tokens = !joined && spec.spelling == Spelling::plain;
    if (type == "Replace" && on_tokens) {
      const std::string content = string_at(step, "content");
      spec.replacements.push_back({read_pattern(step), content, content});
    } else if (type == "Metaspace" && on_tokens) {
      const char* in_first_token = read_prepend_scheme(step) == "never" ? " " : "";
      spec.replacements.push_back({Pattern::literal(string_at(step, "replacement")), " ", in_first_token});
    } else if (type == "ByteFallback" && on_tokens) {
      spec.spelling = Spelling::byte_fallback;
    } else if (type == "ByteLevel" && on_tokens) {
      spec.spelling = Spelling::byte_level;
      joined = true;
    } else if (type == "Fuse") {
      joined = true;
    } else if (type == "Strip" && joined && string_at(step, "content") == " " && step.at("stop") == 0) {
      spec.spaces_to_strip += step.at("start").get<uint32_t>();
    } else {
      fail("the decoder {} is not supported in {}", type, part.dump());
    }
  });
  return spec;
}

// From a string or an object.
AddedToken read_added_token(const Json& token, bool special) {
  if (token.is_string()) return {.content = token.get<std::string>(), .special = special, .normalized = !special};
  special = special || flag(token, "special");
  return {.content = string_at(token, "content"),
          .special = special,
          .normalized = flag(token, "normalized", !special),
          .single_word = flag(token, "single_word"),
          .strip_left = flag(token, "lstrip"),
          .strip_right = flag(token, "rstrip")};
}

// An empty object if the file is not there.
Json read_settings(const fs::path& path) {
  if (!fs::exists(path)) return Json::object();
  Json settings = Json::parse(read_file(path), nullptr, false);
  if (!settings.is_object()) fail("{} is not a JSON object", path.filename().string());
  return settings;
}

constexpr std::array kRoles = {"bos_token", "eos_token", "unk_token", "sep_token",
                               "pad_token", "cls_token", "mask_token"};
constexpr const char* kTokensById = "added_tokens_decoder";
constexpr const char* kExtraTokens = "extra_special_tokens";
constexpr const char* kOlderExtraTokens = "additional_special_tokens";

// tokenizer_config.json, and over it special_tokens_map.json if they are of the same age.
Json read_config(const fs::path& folder) {
  Json config = read_settings(folder / "tokenizer_config.json");
  if (flag(config, "split_special_tokens")) fail("split_special_tokens is not supported");
  if (config.contains(kOlderExtraTokens) && member(config, kExtraTokens).empty()) {
    config[kExtraTokens] = std::move(config[kOlderExtraTokens]);
  }
  if (config.contains(kTokensById)) return config;
  Json map = read_settings(folder / "special_tokens_map.json");
  for (const auto& [key, value] : map.items()) config[key] = std::move(value);
  return config;
}

using TokensById = std::map<int64_t, AddedToken>;

TokensById read_tokens_by_id(const Json& config) {
  TokensById tokens;
  for (const auto& [id, token] : member(config, kTokensById).items()) {
    tokens[Json::parse(id).get<int>()] = read_added_token(token, false);
  }
  return tokens;
}

TokensById read_added_tokens_file(const fs::path& folder, const Json& config) {
  std::vector<std::string> special;
  const auto note = [&](const Json& token) {
    if (token.is_string() || token.contains("content")) special.push_back(read_added_token(token, true).content);
  };
  for (const char* role : kRoles) note(member(config, role));
  for (const Json& token : member(config, kExtraTokens)) note(token);

  TokensById tokens;
  const Json ids = read_settings(folder / "added_tokens.json");
  for (const auto& [content, id] : ids.items()) {
    if (!id.is_number_unsigned()) fail("added_tokens.json gives {:?} no token id", content);
    tokens[id.get<int64_t>()] = read_added_token(content, std::ranges::count(special, content) > 0);
  }
  return tokens;
}

// Adds the tokens that Transformers adds to those of the main file. Returns the ones that the settings call special.
std::vector<std::string> add_tokens(const TokensById& listed, const Json& config, TokenizerSpec& spec) {
  auto& added = spec.added_tokens;
  const size_t in_main_file = added.size();
  for (const auto& [id, token] : listed) {
    if (std::ranges::find(added, token) == added.end()) added.push_back(token);
  }

  // A token with a role is special, unless it is left as tokenizer.json has it. A listed token keeps its other flags,
  // and a new one takes those of its last role.
  const size_t listed_count = added.size();
  std::vector<std::string> special;
  const auto add_special = [&](const Json& value, bool has_role = true) -> std::optional<std::string> {
    if (!value.is_string() && !value.contains("content")) return std::nullopt;
    const AddedToken token = read_added_token(value, true);
    const bool is_listed =
        std::ranges::count(std::span(added).first(listed_count), token.content, &AddedToken::content) > 0;
    if (!is_listed && std::ranges::find(added, token) == added.end()) added.push_back(token);
    for (AddedToken& other : std::span(added).subspan(in_main_file)) {
      if (has_role && other.content == token.content) other.special = true;
    }
    return special.emplace_back(token.content);
  };
  spec.bos_token = add_special(member(config, "bos_token"));
  spec.eos_token = add_special(member(config, "eos_token"));
  for (const char* role : kRoles) add_special(member(config, role));
  for (const auto& [key, value] : config.items()) {
    if (key.ends_with("_token")) add_special(value);
  }
  const Json& extra = member(config, kExtraTokens);
  for (const Json& token : extra) add_special(token, extra.is_object());
  if (!extra.is_array()) {
    for (const Json& token : member(config, kOlderExtraTokens)) add_special(token, false);
  }
  return special;
}

void read_steps(const Json& root, TokenizerSpec& spec) {
  spec.normalizer = read_normalizer(member(root, "normalizer"));
  spec.pre_tokenizer = read_pre_tokenizer(member(root, "pre_tokenizer"));
  read_post_processor(member(root, "post_processor"), spec);
  spec.decoder = read_decoder(member(root, "decoder"));
}

Json parse(const fs::path& path, TokenizerReader::File file, BpeSpec& model) {
  Json root;
  TokenizerReader reader(file, root, model);
  Json::sax_parse(without_indentation(read_file(path)), &reader);
  return root;
}

TokenizerSpec from_tokenizer_file(const fs::path& folder) {
  TokenizerSpec spec;
  const Json root = parse(folder / "tokenizer.json", TokenizerReader::File::tokenizer, spec.model);
  read_model(member(root, "model"), spec.model);
  for (const Json& token : member(root, "added_tokens")) spec.added_tokens.push_back(read_added_token(token, false));
  read_steps(root, spec);
  const Json config = read_config(folder);
  add_tokens(read_tokens_by_id(config), config, spec);
  return spec;
}

TokenizerSpec from_vocabulary_files(const fs::path& folder) {
  Json config = read_config(folder);
  const Json model = read_settings(folder / "config.json");
  const std::string name =
      string_at(member(config, "tokenizer_class").is_null() ? model : config, "tokenizer_class", "");
  const TokenizerClass kind =
      find_tokenizer_class(name, string_at(model, "model_type", ""), flag(config, "add_prefix_space"));

  TokenizerSpec spec;
  parse(folder / "vocab.json", TokenizerReader::File::vocabulary, spec.model);
  if (spec.model.ids.empty()) fail("vocab.json is not an object that gives each token's id");
  spec.model.merges = parse_merges(read_file(folder / "merges.txt"));
  read_steps(Json::parse(kind.steps), spec);
  spec.add_bos = flag(config, "add_bos_token");
  spec.add_eos = flag(config, "add_eos_token");

  const TokensById listed =
      config.contains(kTokensById) ? read_tokens_by_id(config) : read_added_tokens_file(folder, config);
  const Json defaults = Json::parse(kind.special_tokens);
  for (const auto& [role, token] : defaults.items()) {
    if (!config.contains(role)) config[role] = token;
  }
  for (const std::string& content : add_tokens(listed, config, spec)) {
    if (kind.resets_special_tokens) spec.added_tokens.push_back({.content = content, .special = true});
  }
  return spec;
}

}  // namespace

TokenizerSpec read_tokenizer_spec(const fs::path& folder) {
  const bool is_older = !fs::exists(folder / "tokenizer.json") && fs::exists(folder / "vocab.json");
  return is_older ? from_vocabulary_files(folder) : from_tokenizer_file(folder);
}

}  // namespace quire::text
