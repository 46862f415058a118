// What a client may ask of the server. The pages under docs/ list these.
#pragma once

#include <chrono>
#include <cstddef>

namespace kdtree {

// One gRPC request. A full 262,144-token prompt is about 1 MiB of text.
inline constexpr size_t kMaxRequestBytes = size_t{8} << 20;

inline constexpr size_t kMaxGrpcConnections = 4096;
// Calls on one gRPC connection. The client holds further ones back.
inline constexpr int kMaxCallsPerConnection = 8192;
// All of gRPC's buffers. It ends calls and connections to stay within this.
inline constexpr size_t kMaxGrpcBufferBytes = size_t{512} << 20;
// For a gRPC connection with no call. Clients reconnect by themselves.
inline constexpr std::chrono::minutes kGrpcIdleTimeout(5);

inline constexpr size_t kMaxRequestIdBytes = 128;
inline constexpr size_t kMaxStopStrings = 64;
inline constexpr size_t kMaxStopStringBytes = 1024;
inline constexpr size_t kMaxStopTokenIds = 256;
inline constexpr size_t kMaxCacheSaltBytes = 1024;
inline constexpr size_t kMaxLogitBiases = 1024;
inline constexpr size_t kMaxDetokenizeIds = size_t{1} << 20;

inline constexpr size_t kMaxMessages = size_t{1} << 16;
inline constexpr size_t kMaxTools = 1024;
inline constexpr size_t kMaxToolNameBytes = 256;
// The names, descriptions and schemas of a chat's tools, together.
inline constexpr size_t kMaxToolBytes = size_t{4} << 20;

// Prompt tokens times one more than the alternatives, over all choices.
inline constexpr size_t kMaxPromptLogprobs = size_t{1} << 20;

// Requests that wait for a worker to compile their new schemas.
inline constexpr size_t kMaxQueuedCompilations = 1024;

// Requests that the engine holds but has not yet found room to run.
inline constexpr int kMaxWaitingRequests = 1024;

// A request up to this size is read on the thread that received it. A larger
// one waits for a worker, so that tokenising it holds up no other call.
inline constexpr size_t kMaxSmallRequestBytes = size_t{16} << 10;
inline constexpr size_t kMaxQueuedLargeRequests = 256;
inline constexpr size_t kMaxQueuedLargeBytes = kMaxGrpcBufferBytes / 2;

// Tokens held for a client that has stopped reading its stream. With every
// log-probability they still fit the 4 MiB that gRPC clients accept by default.
inline constexpr size_t kMaxUnsentTokens = 8192;

// An HTTP body may hold an agent's screenshots, so it can be larger.
inline constexpr size_t kMaxHttpBodyBytes = size_t{32} << 20;
inline constexpr size_t kMaxHttpHeadBytes = size_t{32} << 10;
// Large bodies that are arriving or waiting to be read, together.
inline constexpr size_t kMaxBufferedHttpBytes = size_t{512} << 20;
inline constexpr size_t kMaxJsonValues = size_t{2} << 20;  // In one body.
inline constexpr size_t kMaxChoices = 128;                 // Prompts times `n`.
inline constexpr size_t kMaxHttpConnections = 4096;

// Over HTTP: for the next request's headers, for its body, and for each write.
// Over gRPC: for a handshake, for a call's request, between pings, and for a
// ping's answer. It is above the 60 seconds for which proxies tend to keep an
// idle connection.
inline constexpr std::chrono::seconds kClientTimeout(75);

}  // namespace kdtree
