#include "server/http/response_writer.h"

#include <boost/beast/http/status.hpp>

#include "absl/strings/str_cat.h"
#include "server/request/record.h"

namespace kdtree {

ResponseWriter::ResponseWriter(const RequestHead& request)
    : keep_alive_(request.keep_alive),
      head_only_(request.method == "HEAD"),
      chunked_(!request.http_1_0) {}

void ResponseWriter::AppendWhole(int status, const char* type,
                                 const std::string& body, std::string& out) {
  AppendHead(status,
             absl::StrCat("Content-Type: ", type,
                          "\r\nContent-Length: ", body.size(), "\r\n"),
             out);
  if (!head_only_) out += body;
  state_ = State::kComplete;
}

void ResponseWriter::AppendEvents(const std::string& events, bool last,
                                  std::string& out) {
  if (state_ == State::kUnbegun) {
    keep_alive_ &= chunked_;
    AppendHead(
        200,
        absl::StrCat("Content-Type: text/event-stream\r\n"
                     "Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n",
                     chunked_ ? "Transfer-Encoding: chunked\r\n" : ""),
        out);
  }
  if (chunked_ && !events.empty()) {
    absl::StrAppend(&out, absl::Hex(events.size()), "\r\n", events, "\r\n");
  } else {
    out += events;
  }
  if (chunked_ && last) out += "0\r\n\r\n";
  state_ = last ? State::kComplete : State::kStreaming;
}

void ResponseWriter::AppendHead(int status, const std::string& fields,
                                std::string& out) const {
  namespace http = boost::beast::http;
  const std::string reason = http::obsolete_reason(http::int_to_status(status));
  absl::StrAppend(&out, "HTTP/1.1 ", status, " ", reason, "\r\n", fields);
  if (!request_id_.empty()) {
    absl::StrAppend(&out, kRequestIdHeader, ": ", request_id_, "\r\n");
  }
  if (status == 401) out += "WWW-Authenticate: Bearer\r\n";
  absl::StrAppend(&out, "Connection: ", keep_alive_ ? "keep-alive" : "close",
                  "\r\n\r\n");
}

}  // namespace kdtree
