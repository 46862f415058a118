// What every gRPC port of the daemon has in common.
#pragma once

#include <optional>
#include <string>

#include "base/tls.h"

namespace grpc {
class ServerBuilder;
}  // namespace grpc

namespace kdtree {

std::string JoinHostPort(const std::string& host, int port);

// Once the server is built, `bound_port` says which port it got.
void AddPort(grpc::ServerBuilder& builder, const std::string& address,
             int max_message_bytes, int& bound_port,
             const std::optional<Tls>& tls = std::nullopt);

}  // namespace kdtree
