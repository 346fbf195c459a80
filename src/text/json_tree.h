#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstddef>
#include <string_view>

namespace quire {

inline constexpr size_t kMaxJsonMembers = 10'000;  // of one object, since a lookup searches from its start

// For JSON from a client: its time is linear in the text whatever the shape. The library's own parser searches an
// ordered object for every key that it adds, and copies all the values whenever the object grows.
// Throws RequestError, whose message starts with `what`.
nlohmann::ordered_json parse_json_tree(std::string_view text, std::string_view what, size_t max_depth,
                                       size_t max_members = kMaxJsonMembers);

}  // namespace quire
