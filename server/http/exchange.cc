#include "server/http/exchange.h"

#include <utility>

#include "server/http/connection.h"
#include "server/http/response_writer.h"
#include "server/http/site.h"

namespace kdtree {

HttpExchange::HttpExchange(Site& site, std::weak_ptr<Connection> connection,
                           std::shared_ptr<RequestRecord> record)
    : site_(site),
      connection_(std::move(connection)),
      record_(std::move(record)) {}

void HttpExchange::Reply(int status, std::string json) {
  Post([status, json = std::move(json)](Connection& connection) {
    connection.Reply(status, kJsonType, json);
  });
}

void HttpExchange::ReplyText(std::string text) {
  Post([text = std::move(text)](Connection& connection) {
    connection.Reply(200, "text/plain; version=0.0.4; charset=utf-8", text);
  });
}

void HttpExchange::SendEvents(std::string events, std::function<void()> sent) {
  Post([events = std::move(events),
        sent = std::move(sent)](Connection& connection) mutable {
    connection.SendEvents(events, std::move(sent), /*last=*/false);
  });
}

void HttpExchange::EndEvents(std::string events) {
  Post([events = std::move(events)](Connection& connection) {
    connection.SendEvents(events, nullptr, /*last=*/true);
  });
}

void HttpExchange::OnCancel(Cancel cancel) {
  const std::lock_guard lock(mutex_);
  cancel_ = std::move(cancel);
  if (!cancelled_.ok()) cancel_(cancelled_);
}

absl::Status HttpExchange::cancelled() const {
  const std::lock_guard lock(mutex_);
  return cancelled_;
}

void HttpExchange::CancelWith(const absl::Status& why) {
  const std::lock_guard lock(mutex_);
  if (!cancelled_.ok()) return;
  cancelled_ = why;
  if (cancel_) cancel_(why);
}

void HttpExchange::Post(std::function<void(Connection&)> task) {
  site_.post([weak = connection_, task = std::move(task)] {
    const std::shared_ptr<Connection> connection = weak.lock();
    if (connection && connection->open()) task(*connection);
  });
}

}  // namespace kdtree
