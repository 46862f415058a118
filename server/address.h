// Hosts as an operator writes them. An IPv6 address may come in brackets.
#pragma once

#include <string>

namespace kdtree {

std::string WithoutBrackets(std::string host);

std::string JoinHostPort(const std::string& host, int port);

// Whether `host` has addresses, and all of them are on loopback.
bool IsLoopback(const std::string& host);

}  // namespace kdtree
