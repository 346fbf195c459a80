#pragma once

#include <nlohmann/json_fwd.hpp>

#include <optional>

#include "text/chat_template.h"

namespace quire {

// The messages as the template can take them, or nothing if it can as they are. As in vLLM, all instructions become one
// system message at the start if some have the role "developer" and the template knows no such role; and, with
// `may_move_system`, if a system message comes later and the template would refuse it or leave it out.
std::optional<nlohmann::ordered_json> fit_roles(const nlohmann::ordered_json& messages, bool may_move_system,
                                                const ChatTemplate& chat_template, ChatOptions options);

}  // namespace quire
