// HTTP/1.1 with one client.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "server/http/exchange.h"
#include "server/http/request_parser.h"
#include "server/http/response_writer.h"
#include "server/http/site.h"
#include "server/http/socket.h"

namespace kdtree {

// Reads a request, writes its response, and starts over. A read is pending even
// while a response is made, so a hang-up shows at once. Use it only on the
// listener's thread.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  using Clock = std::chrono::steady_clock;

  // Adds one to the site's connections, where it stays until it closes.
  static void Open(Site& site, std::unique_ptr<Socket> socket);

  // See HttpExchange.
  void Reply(int status, const char* type, const std::string& body);
  void SendEvents(const std::string& events, std::function<void()> sent,
                  bool last);

  // Acts on what is overdue. One timer for all connections costs less than one
  // for each write.
  void Sweep(Clock::time_point now);

  // Tells the handler to end the open request, if there is one.
  void Cancel(const absl::Status& why);

  void Close();
  bool open() const { return socket_->open(); }

 private:
  class HeldRequest;

  static constexpr Clock::time_point kNever = Clock::time_point::max();

  Connection(Site& site, std::unique_ptr<Socket> socket);

  // The completion handler for every read and write.
  Socket::Done Then(void (Connection::*next)(size_t));

  // A request, in order. It ends in Dispatch or in Refuse.
  void AwaitRequest();
  void Read();
  void OnRead(size_t bytes);
  void Parse();
  std::optional<HttpRefusal> TakeInput();
  std::optional<HttpRefusal> OnHead();
  std::optional<HttpRefusal> CheckClient() const;
  void StartRecord();
  void Dispatch();
  void Refuse(const HttpRefusal& refusal);
  void StopParsing();

  // Its response.
  void Write();
  void OnWritten(size_t bytes);
  void EndRequest();

  Site& site_;
  const std::unique_ptr<Socket> socket_;
  // It came past the limit on connections, and may only make one probe.
  const bool surplus_;

  std::vector<char> arriving_;
  bool reading_ = false;
  bool hanging_up_ = false;  // What arrives is dropped.
  std::string input_;        // Read, but not yet parsed.
  Clock::time_point read_deadline_ = kNever;

  std::optional<RequestParser> parser_;  // While a request is awaited.
  RequestHead head_;
  std::shared_ptr<HeldRequest> request_;    // While its body arrives.
  std::shared_ptr<HttpExchange> exchange_;  // While the handler has it.
  std::shared_ptr<RequestRecord> record_;   // Null for a probe.

  ResponseWriter response_;
  std::string queued_;
  std::optional<std::string> writing_;
  std::vector<std::function<void()>> queued_callbacks_;
  std::vector<std::function<void()>> writing_callbacks_;
  Clock::time_point last_write_;
};

}  // namespace kdtree
