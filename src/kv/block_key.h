#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "step/request.h"

namespace quire {

// Names all that a full block's keys and values depend on. It is a SHA-256, so no prompt can pass for another.
using BlockKey = std::array<uint64_t, 4>;

// Makes keys from tagged fields, each with its length, so that a field of one kind never reads as another.
class KeyChain {
 public:
  KeyChain();
  ~KeyChain();

  // The parent of every first block. It is random, so that a client cannot aim its keys at one bucket of the index.
  const BlockKey& root() const { return root_; }

  // Takes its place for requests with a cache salt. An empty salt is none.
  BlockKey salted_root(std::string_view salt);

  // A block whose last `outputs` tokens were run as output matches only one of which the same holds.
  BlockKey next(const BlockKey& parent, std::span<const Token> tokens, int outputs = 0);

 private:
  class Digest;
  std::unique_ptr<Digest> digest_;
  BlockKey root_{};
};

}  // namespace quire
