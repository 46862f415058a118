// From the bytes of a connection to one request.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "server/http/browser_guard.h"

namespace kdtree {

// What the server needs of a request's line and headers.
struct RequestHead {
  std::string method;
  std::string path;  // Without the query.
  bool keep_alive = false;
  bool http_1_0 = false;
  bool expects_continue = false;
  bool compressed = false;
  std::string authorization;
  std::string request_id;
  BrowserGuard::Headers for_guard;
};

// Keeps to the limits on the sizes of heads and bodies.
class RequestParser {
 public:
  RequestParser();
  ~RequestParser();

  // Takes what it can from the front of `input`. It pauses at the end of the
  // head, and stops at the end of the body.
  std::optional<HttpRefusal> Take(std::string& input);

  bool has_head() const;
  bool done() const;

  // These require has_head().
  RequestHead head() const;
  size_t body_bytes() const;  // As announced, or else so far.
  std::string ReleaseBody();

 private:
  struct Beast;

  std::unique_ptr<Beast> parser_;
};

}  // namespace kdtree
