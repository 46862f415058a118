// From one response to the bytes of a connection.
#pragma once

#include <string>
#include <utility>

#include "server/http/request_parser.h"

namespace kdtree {

inline constexpr char kJsonType[] = "application/json";
inline constexpr char kContinue[] = "HTTP/1.1 100 Continue\r\n\r\n";

// A response is one AppendWhole, or AppendEvents until the `last`.
class ResponseWriter {
 public:
  ResponseWriter() = default;  // For a request whose head cannot be read.
  explicit ResponseWriter(const RequestHead& request);

  // These two must come before any byte.
  void set_request_id(std::string id) { request_id_ = std::move(id); }
  void CloseAfter() { keep_alive_ = false; }

  void AppendWhole(int status, const char* type, const std::string& body,
                   std::string& out);
  void AppendEvents(const std::string& events, bool last, std::string& out);

  bool streaming() const { return state_ == State::kStreaming; }
  bool complete() const { return state_ == State::kComplete; }

  // Whether another request may follow on the connection.
  bool keeps_alive() const { return keep_alive_; }

 private:
  enum class State { kUnbegun, kStreaming, kComplete };

  void AppendHead(int status, const std::string& fields,
                  std::string& out) const;

  bool keep_alive_ = false;
  bool head_only_ = false;
  // HTTP/1.0, which some proxies speak, ends a stream by closing instead.
  bool chunked_ = true;
  std::string request_id_;
  State state_ = State::kUnbegun;
};

}  // namespace kdtree
