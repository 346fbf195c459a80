#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "server/http_config.h"

struct ssl_st;
struct ssl_ctx_st;

// TLS as a filter on bytes, with no socket of its own, so that one connection class serves with and without it.
namespace quire {

class TlsSession {
 public:
  explicit TlsSession(ssl_st* ssl);  // takes it over

  // Appends the text in what came from the client. False once the client has closed or broken the session.
  bool decrypt(std::string_view wire, std::string& text);

  // Appends all that the client is due, `text` included. False if the session is broken.
  bool encrypt(std::string_view text, bool last, std::string& wire);

  // The client is due something, though there may be no text.
  bool has_output() const;

 private:
  void take_output(std::string& wire);

  std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
};

class TlsContext {
 public:
  // Null if `config` asks for no TLS. Throws Error for files or settings that cannot work.
  static std::unique_ptr<const TlsContext> load(const TlsConfig& config);

  explicit TlsContext(const TlsConfig& config);

  // From any thread. Null if there is no memory for it.
  std::unique_ptr<TlsSession> accept() const;

 private:
  std::unique_ptr<ssl_ctx_st, void (*)(ssl_ctx_st*)> context_;
};

}  // namespace quire
