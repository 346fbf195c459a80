#include "server/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <array>
#include <system_error>

#include "base/error.h"

namespace quire {
namespace {

constexpr size_t kRecordBytes = size_t{16} << 10;
constexpr size_t kMaxOwedBytes = size_t{256} << 10;  // of handshakes and alerts, to a client that reads none

void check(int result, std::string_view flag, std::string_view value) {
  if (result == 1) return;
  const unsigned long code = ERR_get_error();
  ERR_clear_error();
  if (ERR_SYSTEM_ERROR(code)) {
    fail("Cannot use {} {}: {}", flag, value, std::generic_category().message(ERR_GET_REASON(code)));
  }
  const char* reason = ERR_reason_error_string(code);
  fail("Cannot use {} {}: {}", flag, value, reason ? reason : "OpenSSL gives no reason");
}

}  // namespace

TlsSession::TlsSession(SSL* ssl) : ssl_(ssl, SSL_free) {}

bool TlsSession::decrypt(std::string_view wire, std::string& text) {
  ERR_clear_error();  // the queue is the thread's, and may hold another session's
  if (BIO_write(SSL_get_rbio(ssl_.get()), wire.data(), static_cast<int>(wire.size())) <= 0) return false;
  std::array<char, kRecordBytes> record;
  for (;;) {
    const int size = SSL_read(ssl_.get(), record.data(), record.size());
    if (size <= 0) {
      return SSL_get_error(ssl_.get(), size) == SSL_ERROR_WANT_READ &&
             BIO_ctrl_pending(SSL_get_wbio(ssl_.get())) <= kMaxOwedBytes;
    }
    text.append(record.data(), size);
  }
}

bool TlsSession::encrypt(std::string_view text, bool last, std::string& wire) {
  ERR_clear_error();
  // A record at a time, since OpenSSL's buffer never shrinks.
  for (size_t at = 0; at < text.size(); at += kRecordBytes) {
    const auto size = static_cast<int>(std::min(text.size() - at, kRecordBytes));
    if (SSL_write(ssl_.get(), text.data() + at, size) != size) return false;
    take_output(wire);
  }
  if (last) SSL_shutdown(ssl_.get());
  take_output(wire);
  return true;
}

bool TlsSession::has_output() const { return BIO_ctrl_pending(SSL_get_wbio(ssl_.get())) > 0; }

void TlsSession::take_output(std::string& wire) {
  BIO* output = SSL_get_wbio(ssl_.get());
  const size_t size = BIO_ctrl_pending(output);
  if (size == 0) return;
  wire.resize(wire.size() + size);
  BIO_read(output, wire.data() + wire.size() - size, static_cast<int>(size));
}

std::unique_ptr<const TlsContext> TlsContext::load(const TlsConfig& config) {
  if (!config.certfile.empty()) return std::make_unique<TlsContext>(config);
  if (config.keyfile.empty() && config.ca_certs.empty() && config.cert_reqs == 0) return nullptr;
  fail("The --ssl flags need --ssl-certfile");
}

TlsContext::TlsContext(const TlsConfig& config) : context_(SSL_CTX_new(TLS_server_method()), SSL_CTX_free) {
  SSL_CTX* context = context_.get();
  if (!context) fail("Cannot start OpenSSL");
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_CIPHER_SERVER_PREFERENCE);
  SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return -1; });  // never ask at the terminal

  check(SSL_CTX_use_certificate_chain_file(context, config.certfile.c_str()), "--ssl-certfile", config.certfile);
  const std::string& keyfile = config.keyfile.empty() ? config.certfile : config.keyfile;
  check(SSL_CTX_use_PrivateKey_file(context, keyfile.c_str(), SSL_FILETYPE_PEM), "--ssl-keyfile", keyfile);
  check(SSL_CTX_check_private_key(context), "--ssl-keyfile", keyfile);
  if (!config.ciphers.empty()) {
    check(SSL_CTX_set_cipher_list(context, config.ciphers.c_str()), "--ssl-ciphers", config.ciphers);
  }

  if (!config.ca_certs.empty()) {
    check(SSL_CTX_load_verify_file(context, config.ca_certs.c_str()), "--ssl-ca-certs", config.ca_certs);
  }
  if (config.cert_reqs == 0) return;
  if (config.cert_reqs < 0 || config.cert_reqs > 2) fail("--ssl-cert-reqs must be 0, 1 or 2, not {}", config.cert_reqs);
  if (config.ca_certs.empty()) fail("--ssl-cert-reqs {} needs --ssl-ca-certs", config.cert_reqs);
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | (config.cert_reqs == 2 ? SSL_VERIFY_FAIL_IF_NO_PEER_CERT : 0), nullptr);
  // Without one, OpenSSL breaks off with a verified client that resumes its session.
  constexpr std::array<unsigned char, 5> kSessionContext{'q', 'u', 'i', 'r', 'e'};
  SSL_CTX_set_session_id_context(context, kSessionContext.data(), kSessionContext.size());
}

std::unique_ptr<TlsSession> TlsContext::accept() const {
  SSL* ssl = SSL_new(context_.get());
  if (!ssl) return nullptr;
  auto session = std::make_unique<TlsSession>(ssl);
  SSL_set_bio(ssl, BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  if (!SSL_get_rbio(ssl) || !SSL_get_wbio(ssl)) return nullptr;
  SSL_set_accept_state(ssl);
  return session;
}

}  // namespace quire
