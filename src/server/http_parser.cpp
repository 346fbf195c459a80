#include "server/http_parser.h"

#include <boost/beast/http/basic_parser.hpp>
#include <boost/beast/http/status.hpp>

#include <algorithm>
#include <cctype>
#include <utility>

#include "base/log.h"
#include "server/json_text.h"

namespace quire::http {

namespace beast = boost::beast::http;
using ErrorCode = boost::system::error_code;
using Text = boost::beast::string_view;

std::string Refusal::json() const { return error_json(status, reason_phrase(status), message); }

std::string_view reason_phrase(int status) { return beast::obsolete_reason(beast::int_to_status(status)); }

// Beast's own message type would reserve all of a declared Content-Length before a byte of it has come.
class RequestParser::Reader final : public beast::basic_parser<true> {
 public:
  explicit Reader(const HttpLimits& limits) : limits(limits) {
    header_limit(static_cast<uint32_t>(std::min<size_t>(limits.header_bytes, UINT32_MAX)));
    body_limit(boost::none);
  }

  std::optional<Refusal> read(std::string& input, bool header_only) {
    ErrorCode error;
    size_t used = 0;
    while (!error && used < input.size() && !(header_only ? is_header_done() : is_done())) {
      used += put(boost::asio::const_buffer(input.data() + used, input.size() - used), error);
    }
    input.erase(0, used);
    if (error == beast::error::header_limit) {
      return Refusal{431, fmt::format("The request's header is larger than {} or has more than {} fields.",
                                      log::bytes(static_cast<double>(limits.header_bytes)), limits.header_count)};
    }
    if (error && error != beast::error::need_more)
      return Refusal{400, fmt::format("The request is not valid HTTP: {}.", error.message())};
    return std::nullopt;
  }

  const HttpLimits& limits;
  HttpRequest request;
  int version = 0;

 private:
  void on_request_impl(beast::verb, Text method, Text target, int number, ErrorCode&) override {
    const size_t mark = target.find('?');
    request.method = method;
    request.path = target.substr(0, mark);
    if (mark != Text::npos) request.query = target.substr(mark + 1);
    version = number;
  }

  void on_field_impl(beast::field, Text name, Text value, ErrorCode& error) override {
    if (request.headers.size() == limits.header_count) {
      error = beast::error::header_limit;
      return;
    }
    std::string& lower = request.headers.emplace_back(name, value).first;
    std::ranges::transform(lower, lower.begin(), [](unsigned char letter) { return std::tolower(letter); });
  }

  void on_header_impl(ErrorCode&) override {
    request.content_type = request.header("content-type");
    request.request_id = request.header("x-request-id");
  }

  size_t on_body_impl(Text bytes, ErrorCode&) override {
    request.body.append(bytes.data(), bytes.size());
    return bytes.size();
  }

  size_t on_chunk_body_impl(uint64_t, Text bytes, ErrorCode& error) override { return on_body_impl(bytes, error); }

  void on_response_impl(int, Text, int, ErrorCode&) override {}
  void on_trailer_field_impl(beast::field, Text, Text, ErrorCode&) override {}
  void on_body_init_impl(const boost::optional<uint64_t>&, ErrorCode&) override {}
  void on_chunk_header_impl(uint64_t, Text, ErrorCode&) override {}
  void on_finish_impl(ErrorCode&) override {}
};

RequestParser::RequestParser(const HttpLimits& limits) : reader_(std::make_unique<Reader>(limits)) {}

RequestParser::~RequestParser() = default;

std::optional<Refusal> RequestParser::read_header(std::string& input) { return reader_->read(input, true); }

std::optional<Refusal> RequestParser::read_body(std::string& input) {
  if (auto refusal = reader_->read(input, false)) return refusal;
  const size_t limit = reader_->limits.body_bytes;
  if (reader_->content_length().value_or(request().body.size()) <= limit) return std::nullopt;
  return Refusal{413, fmt::format("The request's body is larger than {}.", log::bytes(static_cast<double>(limit)))};
}

bool RequestParser::has_header() const { return reader_->is_header_done(); }
bool RequestParser::done() const { return reader_->is_done(); }
HttpRequest& RequestParser::request() { return reader_->request; }
bool RequestParser::is_http_1_1() const { return reader_->version >= 11; }
bool RequestParser::wants_keep_alive() const { return is_http_1_1() && reader_->keep_alive(); }

bool RequestParser::expects_continue() const {
  return boost::beast::iequals(reader_->request.header("expect"), "100-continue");
}

}  // namespace quire::http
