#include "server/grpc/listen.h"

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_builder.h>

namespace kdtree {

std::shared_ptr<grpc::ServerCredentials> Credentials(
    const std::optional<Tls>& tls) {
  if (!tls) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      tls->authorities.empty()
          ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
          : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = tls->authorities;
  options.pem_key_cert_pairs = {{tls->key, tls->certificates}};
  return grpc::SslServerCredentials(options);
}

void LimitMessages(grpc::ServerBuilder& builder, int max_message_bytes) {
  builder.SetMaxReceiveMessageSize(max_message_bytes);
  // gRPC inflates a message in full before it looks at the size.
  for (const auto algorithm : {GRPC_COMPRESS_DEFLATE, GRPC_COMPRESS_GZIP}) {
    builder.SetCompressionAlgorithmSupportStatus(algorithm, false);
  }
}

void AddPort(grpc::ServerBuilder& builder, const std::string& address,
             int max_message_bytes, int& bound_port) {
  builder.AddListeningPort(address, Credentials(std::nullopt), &bound_port);
  // By default a second server would share the port, and take half the calls.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  LimitMessages(builder, max_message_bytes);
}

}  // namespace kdtree
