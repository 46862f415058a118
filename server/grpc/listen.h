// What every gRPC port of the daemon has in common.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/tls.h"

namespace grpc {
class ServerBuilder;
class ServerCredentials;
}  // namespace grpc

namespace kdtree {

// Without `tls`, for plain text.
std::shared_ptr<grpc::ServerCredentials> Credentials(
    const std::optional<Tls>& tls);

void LimitMessages(grpc::ServerBuilder& builder, int max_message_bytes);

// In plain text. Once the server is built, `bound_port` says which port it got.
void AddPort(grpc::ServerBuilder& builder, const std::string& address,
             int max_message_bytes, int& bound_port);

}  // namespace kdtree
