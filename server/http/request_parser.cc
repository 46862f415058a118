// The only file that includes Beast's parser, which is slow to compile.

#include "server/http/request_parser.h"

#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "server/limits.h"
#include "server/request/record.h"

namespace kdtree {
namespace {

namespace http = boost::beast::http;
using Error = boost::system::error_code;

HttpRefusal RefusalFor(Error error) {
  if (error == http::error::body_limit) {
    return {413, absl::StrCat("the body is over the limit of ",
                              kMaxHttpBodyBytes, " bytes")};
  }
  if (error == http::error::header_limit) {
    return {431, absl::StrCat("the headers are over the limit of ",
                              kMaxHttpHeadBytes, " bytes")};
  }
  return {400, "the request is not valid HTTP/1.1: " + error.message()};
}

}  // namespace

struct RequestParser::Beast : http::request_parser<http::string_body> {};

RequestParser::RequestParser() : parser_(std::make_unique<Beast>()) {
  parser_->header_limit(kMaxHttpHeadBytes);
  parser_->body_limit(kMaxHttpBodyBytes);
}

RequestParser::~RequestParser() = default;

std::optional<HttpRefusal> RequestParser::Take(std::string& input) {
  const bool had_head = has_head();
  boost::asio::const_buffer rest(input.data(), input.size());
  Error error;
  while (rest.size() > 0 && !error && !done() && has_head() == had_head) {
    rest += parser_->put(rest, error);
  }
  input.erase(0, input.size() - rest.size());
  if (error == http::error::need_more) {
    // Beast sets no limit on a chunk's own header, or on the trailers.
    if (input.size() <= kMaxHttpHeadBytes) return std::nullopt;
    error = http::error::header_limit;
  }
  return error ? std::optional(RefusalFor(error)) : std::nullopt;
}

bool RequestParser::has_head() const { return parser_->is_header_done(); }

bool RequestParser::done() const { return parser_->is_done(); }

RequestHead RequestParser::head() const {
  using http::field;
  const auto& given = parser_->get();
  RequestHead head = {
      .method = given.method_string(),
      .path = given.target().substr(0, given.target().find('?')),
      .keep_alive = given.keep_alive(),
      .http_1_0 = given.version() < 11,
      .expects_continue =
          boost::beast::iequals(given[field::expect], "100-continue"),
      .compressed = given.count(field::content_encoding) > 0,
      .authorization = given[field::authorization],
      .request_id = given[kRequestIdHeader],
      .for_guard = {.host = given[field::host],
                    .has_origin = given.count(field::origin) > 0}};
  if (given.method() == http::verb::post) {
    head.for_guard.content_type = given[field::content_type];
  }
  return head;
}

size_t RequestParser::body_bytes() const {
  return parser_->content_length().value_or(parser_->get().body().size());
}

std::string RequestParser::ReleaseBody() {
  return std::move(parser_->get().body());
}

}  // namespace kdtree
