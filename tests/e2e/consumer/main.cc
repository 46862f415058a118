// Usage: consumer HOST:PORT PROMPT
#include <kdtree/client.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const kdtree::Client client(argv[1]);
  kdtree::v1::GenerateRequest request;
  request.set_prompt(argv[2]);
  request.set_max_tokens(16);
  request.mutable_sampling()->set_temperature(0);
  const auto answer = client.Generate(request);
  if (!answer.ok()) {
    std::cerr << answer.status() << "\n";
    return 1;
  }
  std::cout << answer->text();
}
