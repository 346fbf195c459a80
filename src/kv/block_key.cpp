#include "kv/block_key.h"

#include <openssl/evp.h>

#include <random>

#include "base/error.h"

namespace quire {
namespace {

// Whatever else changes a block's contents, or who may share it, gets a tag of its own here.
enum class Field : uint32_t { parent, tokens, salt, outputs };

}  // namespace

// Fetches the algorithm once: looking it up costs more than hashing a block.
class KeyChain::Digest {
 public:
  Digest() {
    if (!algorithm_ || !context_) fail("OpenSSL offers no SHA-256, which the prefix cache needs");
  }

  void start() { QUIRE_CHECK(EVP_DigestInit_ex(context_.get(), algorithm_.get(), nullptr) == 1); }

  void add(Field field, std::span<const std::byte> value) {
    const std::array header{static_cast<uint32_t>(field), static_cast<uint32_t>(value.size())};
    QUIRE_CHECK(EVP_DigestUpdate(context_.get(), header.data(), sizeof header) == 1);
    QUIRE_CHECK(EVP_DigestUpdate(context_.get(), value.data(), value.size()) == 1);
  }

  BlockKey finish() {
    BlockKey key;
    QUIRE_CHECK(EVP_DigestFinal_ex(context_.get(), reinterpret_cast<unsigned char*>(key.data()), nullptr) == 1);
    return key;
  }

 private:
  std::unique_ptr<EVP_MD, decltype(&EVP_MD_free)> algorithm_{EVP_MD_fetch(nullptr, "SHA256", nullptr), EVP_MD_free};
  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

KeyChain::KeyChain() : digest_(std::make_unique<Digest>()) {
  std::random_device device;
  for (uint64_t& word : root_) word = std::uniform_int_distribution<uint64_t>()(device);
}

KeyChain::~KeyChain() = default;

BlockKey KeyChain::salted_root(std::string_view salt) {
  if (salt.empty()) return root_;
  digest_->start();
  digest_->add(Field::parent, std::as_bytes(std::span(root_)));
  digest_->add(Field::salt, std::as_bytes(std::span(salt)));
  return digest_->finish();
}

BlockKey KeyChain::next(const BlockKey& parent, std::span<const Token> tokens, int outputs) {
  digest_->start();
  digest_->add(Field::parent, std::as_bytes(std::span(parent)));
  digest_->add(Field::tokens, std::as_bytes(tokens));
  if (outputs > 0) digest_->add(Field::outputs, std::as_bytes(std::span(&outputs, 1)));
  return digest_->finish();
}

}  // namespace quire
