// Between the API's messages and the server's own types. Nothing here judges a
// value; that is the validator's job.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "engine/engine.h"
#include "engine/request.h"
#include "kdtree/v1/inference.pb.h"
#include "server/request/client_request.h"

namespace kdtree {

// A field from a newer API would otherwise be ignored without a word.
absl::Status RefuseUnknownFields(const google::protobuf::Message& message);

Chat FromProto(const v1::Chat& message);
ClientRequest FromProto(v1::GenerateRequest message);

v1::GenerateResponse ToProto(const Delta& delta);

v1::GetModelInfoResponse DescribeModel(const std::string& name,
                                       const Engine& engine);

}  // namespace kdtree
