#include "server/ranks/child.h"

#include <fcntl.h>
#include <spawn.h>
#include <spdlog/spdlog.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <iterator>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/log.h"

namespace kdtree {
namespace {

using File = std::unique_ptr<FILE, int (*)(FILE*)>;

struct Pipe {
  File reader;
  File writer;
};

struct Process {
  pid_t pid = 0;
  File output;
};

absl::StatusOr<Pipe> OpenPipe() {
  std::array<int, 2> ends = {};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) {
    return absl::ErrnoToStatus(errno, "cannot open a pipe to a follower");
  }
  return Pipe{.reader = {fdopen(ends[0], "r"), fclose},
              .writer = {fdopen(ends[1], "w"), fclose}};
}

// The process inherits our blocked SIGTERM and SIGINT. So a signal to the whole
// process group leaves it running, while the leader finishes open calls.
absl::StatusOr<Process> Spawn(std::vector<std::string> arguments,
                              const std::string& input_text) {
  ASSIGN_OR_RETURN(Pipe input, OpenPipe());
  ASSIGN_OR_RETURN(Pipe output, OpenPipe());
  fwrite(input_text.data(), 1, input_text.size(), input.writer.get());
  input.writer.reset();

  std::vector<char*> argv(arguments.size() + 1);
  for (size_t i = 0; i < arguments.size(); ++i) argv[i] = arguments[i].data();
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, fileno(input.reader.get()), 0);
  posix_spawn_file_actions_adddup2(&actions, fileno(output.writer.get()), 1);
  posix_spawn_file_actions_adddup2(&actions, 1, 2);
  posix_spawn_file_actions_addclosefrom_np(&actions, 3);
  pid_t pid = 0;
  // Unlike its path, this is still our binary after an upgrade on disk.
  const int error = posix_spawn(&pid, "/proc/self/exe", &actions, nullptr,
                                argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return absl::ErrnoToStatus(error, "cannot start a follower");
  return Process{.pid = pid, .output = std::move(output.reader)};
}

void RelayOutput(FILE* output, int rank) {
  char* line = nullptr;
  size_t capacity = 0;
  for (ssize_t size = 0; (size = getline(&line, &capacity, output)) > 0;) {
    if (line[size - 1] == '\n') line[size - 1] = '\0';
    LogForRank(rank, line);
  }
  std::free(line);
}

// Leaves the process unreaped, so that its id cannot pass to another.
void AwaitExit(pid_t pid, int rank, Peers& peers) {
  siginfo_t exit = {};
  waitid(P_PID, pid, &exit, WEXITED | WNOWAIT);
  const bool killed = exit.si_code != CLD_EXITED;
  // One that exits by itself has usually sent a better reason.
  if (!killed && (exit.si_status == 0 || !peers.health(kFarewell).ok())) return;
  const std::string news =
      absl::StrCat(NameRanks({rank}),
                   killed ? " was killed by signal " : " exited with status ",
                   exit.si_status);
  spdlog::warn("{}", news);
  peers.End(absl::UnavailableError(news)).IgnoreError();
}

}  // namespace

Child::Child(std::vector<std::string> command_line, Assignment assignment,
             const Secret& secret, Peers& peers) {
  const int rank = assignment.rank;
  command_line.insert(
      command_line.begin() + 1,
      absl::StrCat(Assignment::kFlag, "=",
                   absl::StrJoin({rank, assignment.ranks,
                                  assignment.leader_port, assignment.parent},
                                 ",")));
  std::promise<pid_t> pid;
  pid_ = pid.get_future();
  // Linux kills the child when the thread that started it ends, so one thread
  // both starts it and outlives it.
  watcher_ = std::async(
      std::launch::async, [command_line = std::move(command_line), secret, rank,
                           pid = std::move(pid), &peers]() mutable {
        const auto process = Spawn(command_line, secret.text());
        pid.set_value(process.ok() ? process->pid : -1);
        if (!process.ok()) return peers.End(process.status()).IgnoreError();
        spdlog::info("started rank {} as process {}", rank, process->pid);
        RelayOutput(process->output.get(), rank);
        AwaitExit(process->pid, rank, peers);
      });
}

Child::~Child() {
  const pid_t pid = pid_.get();
  if (pid < 0) return;
  if (watcher_.wait_for(kFarewell) == std::future_status::timeout) {
    kill(pid, SIGKILL);
  }
  watcher_.wait();
  waitpid(pid, nullptr, 0);
}

std::list<Child> StartChildren(const RankOptions& options, int nnodes,
                               const LinkOptions& link, Peers& peers) {
  std::list<Child> children;
  for (int i = 1; i < peers.ranks() / nnodes; ++i) {
    const Assignment assignment = {.rank = peers.rank() + i,
                                   .ranks = peers.ranks(),
                                   .leader_port = link.port,
                                   .parent = getpid()};
    children.emplace_back(options.command_line, assignment, link.secret, peers);
  }
  return children;
}

absl::StatusOr<Secret> BecomeChild(const Assignment& assignment) {
  prctl(PR_SET_NAME, absl::StrCat("kdtree-rank-", assignment.rank).c_str());
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != assignment.parent) {
    return absl::UnavailableError("the daemon that started this rank is gone");
  }
  return Secret(std::string(std::istreambuf_iterator<char>(std::cin), {}));
}

}  // namespace kdtree
