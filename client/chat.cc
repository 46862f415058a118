#include "client/chat.h"

#include <poll.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <optional>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/file.h"
#include "base/status.h"
#include "client/terminal.h"

namespace kdtree {
namespace {

volatile std::sig_atomic_t interrupted = 0;

bool Interactive() { return isatty(STDIN_FILENO) != 0; }

// Nobody types a line this soon after the last.
bool PasteGoesOn() {
  pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
  return Interactive() && poll(&input, 1, /*timeout=*/20) > 0;
}

// A line, and those after it while it ends in a backslash or is being pasted.
// Empty at the end of the input.
std::optional<std::string> ReadMessage() {
  if (Interactive()) std::cerr << "\n> ";
  std::optional<std::string> message;
  for (std::string raw; std::getline(std::cin, raw);) {
    absl::string_view line =
        absl::StripPrefix(absl::StripSuffix(raw, "\r"), kByteOrderMark);
    const bool goes_on = absl::ConsumeSuffix(&line, "\\") || PasteGoesOn();
    absl::StrAppend(message ? &(*message += '\n') : &message.emplace(), line);
    if (!goes_on) break;
  }
  return message;
}

// Shows one answer as it arrives.
class AnswerPrinter {
 public:
  absl::Status Add(const v1::GenerateResponse& delta) {
    if (!delta.reasoning().empty()) {
      const char* label = std::exchange(reasoning_, true) ? "" : "Thinking: ";
      Aside(label + delta.reasoning());
    }
    if (delta.text().empty()) return absl::OkStatus();
    EndReasoning();
    line_open_ = !delta.text().ends_with('\n');
    return Print(delta.text());
  }

  absl::Status End(const std::string& remark) {
    EndReasoning();
    if (line_open_) RETURN_IF_ERROR(Print("\n"));
    if (!remark.empty()) Aside("[" + remark + "]\n");
    return absl::OkStatus();
  }

 private:
  // Faint on a terminal.
  static void Aside(const std::string& text) {
    const bool terminal = isatty(STDERR_FILENO) != 0;
    std::cerr << (terminal ? "\x1b[2m" + Printable(text) + "\x1b[0m" : text);
  }

  void EndReasoning() {
    if (std::exchange(reasoning_, false)) std::cerr << "\n\n";
  }

  bool reasoning_ = false;
  bool line_open_ = false;
};

// Adds the answer to `request`, or as much as came before Ctrl-C.
absl::Status Answer(const Client& client, v1::GenerateRequest& request) {
  interrupted = 0;
  const auto usual = std::signal(SIGINT, [](int) {
    interrupted = 1;
    std::signal(SIGINT, SIG_DFL);  // A second one ends even a stalled call.
  });
  const absl::Cleanup restore = [usual] { std::signal(SIGINT, usual); };

  AnswerPrinter printer;
  v1::ChatMessage answer;
  answer.set_role("assistant");
  std::string remark;
  const absl::Status status =
      client.Stream(request, [&](const v1::GenerateResponse& delta) {
        if (interrupted) return absl::CancelledError("interrupted");
        answer.mutable_reasoning()->append(delta.reasoning());
        answer.mutable_content()->append(delta.text());
        if (delta.finish_reason() == v1::FINISH_REASON_LENGTH) {
          remark = "ended by the length limit";
        }
        return printer.Add(delta);
      });
  const bool stopped = interrupted && Interactive();
  RETURN_IF_ERROR(printer.End(stopped ? "interrupted" : remark));
  if (!stopped) RETURN_IF_ERROR(status);
  *request.mutable_chat()->add_messages() = std::move(answer);
  return absl::OkStatus();
}

}  // namespace

absl::Status RunChat(const Client& client, v1::GenerateRequest request) {
  ASSIGN_OR_RETURN(const v1::GetModelInfoResponse info, client.GetModelInfo());
  if (Interactive()) {
    std::cerr << "Chatting with " << Printable(info.name())
              << ". Ctrl-C stops an answer, /clear starts over, and Ctrl-D "
                 "ends.\n";
  }
  const v1::Chat opening = request.chat();
  v1::Chat& chat = *request.mutable_chat();
  while (const std::optional<std::string> text = ReadMessage()) {
    const absl::string_view words = absl::StripAsciiWhitespace(*text);
    if (words == "/clear") chat = opening;
    if (words == "/clear" || words.empty()) continue;

    v1::ChatMessage& message = *chat.add_messages();
    message.set_role("user");
    message.set_content(*text);
    absl::Status status = Answer(client, request);
    if (status.ok()) continue;
    if (!Interactive()) return status;
    // The conversation is worth more than one failed call.
    std::cerr << "kdtree: " << Printable(status.ToString()) << "\n";
    chat.mutable_messages()->RemoveLast();
  }
  if (Interactive()) std::cerr << "\n";
  return absl::OkStatus();
}

}  // namespace kdtree
