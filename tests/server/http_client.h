#pragma once

#include <string>

namespace kdtree {

struct HttpResponse {
  int status = 0;  // 0 if the connection closed instead.
  std::string head;
  std::string body;
};

// A blocking connection to a port on 127.0.0.1, over which a test can send any
// bytes. It aborts if it is kept waiting for a minute.
class HttpClient {
 public:
  explicit HttpClient(const std::string& address);
  HttpClient(const HttpClient&) = delete;
  HttpClient& operator=(const HttpClient&) = delete;
  ~HttpClient();

  void Send(const std::string& bytes) const;

  // Each reads on from where the last stopped.
  HttpResponse ReadHead();
  std::string ReadChunk();  // Empty at the end of a stream.
  HttpResponse Read();
  std::string ReadToEnd();
  std::string Take(size_t bytes);  // Fewer if the connection closes.

  HttpResponse Ask(const std::string& request) {
    Send(request);
    return Read();
  }

 private:
  bool Fill();  // False once the connection has closed.
  std::string TakeThrough(const std::string& ending);

  int socket_;
  std::string unread_;
};

std::string HttpGet(const std::string& path);
std::string HttpPost(const std::string& path, const std::string& json);

}  // namespace kdtree
