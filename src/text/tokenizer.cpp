#include "text/tokenizer.h"

#include <algorithm>
#include <exception>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "text/detokenizer.h"
#include "text/tokenizer_spec.h"
#include "text/utf8.h"

namespace quire {

struct Tokenizer::Parts {
  explicit Parts(text::TokenizerSpec spec)
      : model(std::move(spec.model)),
        normalizer(std::move(spec.normalizer)),
        pre_tokenizer(std::move(spec.pre_tokenizer)),
        prefix(std::move(spec.prefix)),
        suffix(std::move(spec.suffix)) {
    std::vector<text::AddedToken> added = number(spec.added_tokens);
    std::vector<std::string_view> spellings = model.spellings();
    for (text::AddedToken& token : added) {
      if (token.normalized) token.content = normalizer.apply(token.content).text;
      (token.normalized ? normalized_tokens : raw_tokens).add(token.content, token);
      spellings.resize(std::max<size_t>(spellings.size(), token.id + 1));
      spellings[token.id] = token.content;
    }
    decoder.emplace(std::move(spec.decoder), spellings);
    special.resize(spellings.size());
    for (const text::AddedToken& token : added) special[token.id] = token.special;

    for (const auto* ids : {&prefix, &suffix}) {
      for (const int32_t id : *ids) {
        if (!decoder->has(id)) fail("the post-processor adds the id {}, which is not in the vocabulary", id);
      }
    }
    if (spec.bos_token) bos = find(*spec.bos_token);
    if (spec.eos_token) eos = find(*spec.eos_token);
    if (spec.add_bos && bos) prefix.push_back(*bos);
    if (spec.add_eos && eos) suffix.push_back(*eos);
  }

  // Gives each added token its id in the vocabulary, or else the next free one. Of a token that is listed twice the
  // later flags hold, but one that was special stays so.
  std::vector<text::AddedToken> number(const std::vector<text::AddedToken>& listed) {
    std::vector<text::AddedToken> added;
    std::unordered_map<int32_t, size_t> index_of_id;
    int32_t next_id = model.token_count();
    for (text::AddedToken token : listed) {
      if (token.content.empty()) continue;
      token.id = find(token.content).value_or(next_id);
      next_id = std::max(next_id, token.id + 1);
      added_ids[token.content] = token.id;
      const auto [found, is_new] = index_of_id.try_emplace(token.id, added.size());
      if (is_new) added.emplace_back();
      token.special = token.special || added[found->second].special;
      added[found->second] = std::move(token);
    }
    return added;
  }

  std::optional<int32_t> find(std::string_view token) const {
    if (const auto found = added_ids.find(std::string(token)); found != added_ids.end()) return found->second;
    const int32_t id = model.find(token);
    return id == text::kNoToken ? std::nullopt : std::optional(id);
  }

  text::Bpe model;
  text::Normalizer normalizer;
  text::PreTokenizer pre_tokenizer;
  std::vector<int32_t> prefix, suffix;
  std::unordered_map<std::string, int32_t> added_ids;
  text::AddedTokenFinder raw_tokens, normalized_tokens;
  std::optional<text::Decoder> decoder;
  std::vector<bool> special;  // by id
  std::optional<int32_t> bos, eos;
};

Tokenizer::Tokenizer(const std::filesystem::path& folder) {
  try {
    parts_ = std::make_unique<const Parts>(text::read_tokenizer_spec(folder));
  } catch (const std::exception& error) {
    fail("cannot load the tokenizer in {}: {}", folder.string(), error.what());
  }
}

Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&&) noexcept = default;
Tokenizer::~Tokenizer() = default;

std::vector<int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  if (const size_t valid = text::valid_length(text); valid < text.size()) {
    throw RequestError(fmt::format("The text is not valid UTF-8 at byte {}.", valid));
  }
  const Parts& parts = *parts_;
  std::vector<int32_t> ids;
  if (add_special_tokens) ids = parts.prefix;

  text::Bpe::Scratch scratch;
  const auto add_token = [&](int32_t id) { ids.push_back(id); };
  const auto add_word = [&](std::string_view word) { parts.model.encode(word, scratch, ids); };
  const auto add_raw_text = [&](std::string_view raw) {
    const text::Normalizer::Result normal = parts.normalizer.apply(raw);
    const auto add_normal_text = [&](std::string_view piece) {
      const bool at_start = raw.data() == text.data() && normal.keeps_start && piece.data() == normal.text.data();
      parts.pre_tokenizer.for_each_word(piece, at_start, add_word);
    };
    parts.normalized_tokens.split(normal.text, add_normal_text, add_token);
  };
  parts.raw_tokens.split(text, add_raw_text, add_token);

  if (add_special_tokens) ids.insert(ids.end(), parts.suffix.begin(), parts.suffix.end());
  return ids;
}

std::string Tokenizer::decode(std::span<const int32_t> ids, bool skip_special_tokens) const {
  Detokenizer detokenizer(*this, {}, skip_special_tokens);
  std::string text;
  for (const int32_t id : ids) text += detokenizer.add(id);
  text += detokenizer.flush();
  return text;
}

std::string_view Tokenizer::bytes(int32_t id) const { return decoder().bytes(id); }
std::string_view Tokenizer::spelling(int32_t id) const { return decoder().spelling(id); }
bool Tokenizer::is_special(int32_t id) const { return decoder().has(id) && parts_->special[id]; }
std::optional<int32_t> Tokenizer::find(std::string_view token) const { return parts_->find(token); }
int32_t Tokenizer::vocab_size() const { return decoder().size(); }
std::optional<int32_t> Tokenizer::bos_id() const { return parts_->bos; }
std::optional<int32_t> Tokenizer::eos_id() const { return parts_->eos; }
const text::Decoder& Tokenizer::decoder() const { return *parts_->decoder; }

}  // namespace quire
