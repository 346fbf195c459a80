// The input is a template. It renders, or it is refused with an Error.

#include "jinja/template.h"

#include "base/error.h"
#include "fuzz/target.h"

namespace {

using namespace quire::jinja;

Entries make_variables() {
  const auto text = [](std::string_view bytes) { return Value::string(bytes); };
  const Value call = Value::dict(
      {{text("name"), text("f")},
       {text("arguments"),
        Value::dict({{text("a"), Value::integer(-3)}, {text("b"), Value::real(0.5)}, {text("c"), Value()}})}});
  const Value messages = Value::list({
      Value::dict({{text("role"), text("user")}, {text("content"), text(" Héllo,\n\"wörld\" 🙂 ")}}),
      Value::dict({{text("role"), text("assistant")}, {text("tool_calls"), Value::list({call})}}),
  });
  return {{text("messages"), messages}, {text("s"), text("a ßİ,b")}, {text("yes"), Value::boolean(true)}};
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const Entries variables = make_variables();
  constexpr Limits kLimits{.steps = 20'000, .text_bytes = 1 << 16, .total_bytes = 1 << 20};
  try {
    QUIRE_CHECK(Template(quire::fuzz::as_text(data, size)).render(variables, kLimits).size() <= kLimits.text_bytes);
  } catch (const quire::Error& error) {
    if (!std::string_view(error.what()).starts_with("line ")) throw;
  }
  return 0;
}
