#include "server/openai/generation.h"

#include <functional>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/openai/responses.h"
#include "server/request/record.h"
#include "server/request/relay.h"

namespace kdtree {
namespace {

using Relays = std::vector<std::weak_ptr<Relay>>;

void CancelAll(const Relays& relays, const absl::Status& why) {
  for (const std::weak_ptr<Relay>& weak : relays) {
    if (const std::shared_ptr<Relay> relay = weak.lock()) relay->Cancel(why);
  }
}

// Joins the choices' relays into one response. The relays own it, and the
// engine or a pending write owns each of them.
class Generation : public std::enable_shared_from_this<Generation> {
 public:
  Generation(AnswerWriter writer, bool stream,
             std::shared_ptr<HttpExchange> exchange)
      : stream_(stream),
        exchange_(std::move(exchange)),
        writer_(std::move(writer)) {}

  void Start(std::vector<Request> requests, Intake& intake) {
    std::vector<std::shared_ptr<Relay>> relays;
    unfinished_ = static_cast<int>(requests.size());
    relays.reserve(unfinished_);
    for (int index = 0; index < unfinished_; ++index) {
      relays.push_back(std::make_shared<Relay>(
          stream_ ? Relay::Mode::kStream : Relay::Mode::kWhole,
          intake.senders(),
          std::bind_front(&Generation::Send, shared_from_this(), index),
          exchange_->record()));
    }
    relays_.assign(relays.begin(), relays.end());
    if (stream_) exchange_->SendEvents("", nullptr);
    exchange_->OnCancel(std::bind_front(CancelAll, relays_));
    for (size_t i = 0; i < relays.size(); ++i) {
      relays[i]->Start(intake.engine(), std::move(requests[i]));
    }
  }

 private:
  void Send(int index, const absl::StatusOr<Delta>& delta) {
    const std::lock_guard lock(mutex_);
    if (unfinished_ == 0) return;
    if (!delta.ok()) return Fail(delta.status());
    if (delta->finish) --unfinished_;
    if (!stream_) {
      writer_.Keep(index, *delta);
      if (unfinished_ == 0) exchange_->Reply(200, writer_.Whole());
      return;
    }
    std::string events = writer_.Events(index, *delta);
    if (unfinished_ == 0) {
      exchange_->EndEvents(events + writer_.LastEvents());
    } else if (delta->finish) {
      exchange_->SendEvents(std::move(events), nullptr);
    } else {
      exchange_->SendEvents(
          std::move(events),
          std::bind_front(&Relay::Sent, relays_[index].lock()));
    }
  }

  void Fail(const absl::Status& error) {
    unfinished_ = 0;
    CancelAll(relays_, error);
    if (stream_) {
      exchange_->EndEvents(AsEvent(ErrorJson(error)) + AsEvent("[DONE]"));
    } else {
      exchange_->Reply(HttpStatusOf(error), ErrorJson(error));
    }
  }

  const bool stream_;
  const std::shared_ptr<HttpExchange> exchange_;
  Relays relays_;  // Set before any of them starts.

  std::mutex mutex_;
  AnswerWriter writer_;
  int unfinished_ = 0;  // Choices.
};

absl::Status InClientsTerms(const absl::Status& refusal,
                            const Completion& asked) {
  for (const auto& [ours, theirs] : asked.renamed) {
    const std::string message(refusal.message());
    if (message.starts_with(ours + ':')) {
      return {refusal.code(), theirs + message.substr(ours.size())};
    }
  }
  return refusal;
}

// Takes the prompts out of `asked`. A prompt's choices differ in their seeds.
absl::StatusOr<std::vector<Request>> ValidateChoices(Completion& asked,
                                                     const Engine& engine) {
  if (asked.echo && engine.tokenizer() == nullptr) {
    return absl::InvalidArgumentError("echo: needs a tokenizer");
  }
  std::vector<Request> requests;
  for (Prompt& prompt : asked.prompts) {
    ClientRequest one = asked.settings;
    one.prompt = std::move(prompt);
    absl::StatusOr<Request> request = Validate(std::move(one), engine);
    if (!request.ok()) return InClientsTerms(request.status(), asked);
    for (int i = 0; i < asked.n; ++i) {
      requests.push_back(*request);
      requests.back().sampling.seed += i;
    }
  }
  RETURN_IF_ERROR(InClientsTerms(CheckPromptLogprobs(requests), asked));
  return requests;
}

}  // namespace

absl::Status StartGeneration(Completion asked, Intake& intake,
                             std::shared_ptr<HttpExchange> exchange) {
  const Engine& engine = intake.engine();
  ASSIGN_OR_RETURN(std::vector<Request> requests,
                   ValidateChoices(asked, engine));
  AnswerWriter writer(asked, requests, exchange->record()->id(),
                      intake.model_name(), engine.tokenizer());
  std::make_shared<Generation>(std::move(writer), asked.stream,
                               std::move(exchange))
      ->Start(std::move(requests), intake);
  return absl::OkStatus();
}

}  // namespace kdtree
