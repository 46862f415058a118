// Tells ThreadSanitizer how gRPC hands work between threads. The installed gRPC
// and Abseil are not instrumented, so without this every callback would seem to
// race with the code that asked for it. Each function here stands in front of
// the library's own, and adds only an order that the library promises.

#include <dlfcn.h>
#include <grpc/grpc.h>
#include <grpc/support/sync.h>
#include <grpcpp/support/server_callback.h>
#include <sanitizer/tsan_interface.h>

#include "absl/synchronization/mutex.h"
#include "base/check.h"

namespace {

// Calls the library's function of the same name as the one that calls this.
// `kLine` gives each caller a copy of its own.
template <typename Result, int kLine, typename... Args>
[[gnu::noipa]] Result CallHidden(Args... args) {
  static void* const hidden = [](void* in_caller) {
    Dl_info caller = {};
    CHECK(dladdr(in_caller, &caller) != 0 && caller.dli_sname != nullptr);
    return dlsym(RTLD_NEXT, caller.dli_sname);
  }(__builtin_return_address(0));
  return reinterpret_cast<Result (*)(Args...)>(hidden)(args...);
}

// An operation starts before its event leaves a completion queue.
char operations;

grpc_event Completed(grpc_event event) {
  if (event.type == GRPC_OP_COMPLETE) __tsan_acquire(&operations);
  return event;
}

// Calls OnCancel once, as gRPC does just before it lowers `count`.
class CancelThenRelease final : public grpc::internal::ServerReactor {
 public:
  CancelThenRelease(ServerReactor& reactor, void* count)
      : reactor_(reactor), count_(count) {}

  bool InternalInlineable() override { return reactor_.InternalInlineable(); }
  void OnDone() override { reactor_.OnDone(); }
  void OnCancel() override {
    reactor_.OnCancel();
    __tsan_release(count_);
    delete this;
  }

 private:
  ServerReactor& reactor_;
  void* count_;
};

}  // namespace

// OnDone comes after every other callback of its call.
void grpc::internal::ServerCallbackCall::CallOnCancel(ServerReactor* reactor) {
  ServerReactor* once =
      new CancelThenRelease(*reactor, &callbacks_outstanding_);
  CallHidden<void, __LINE__>(this, once);
}

void grpc::internal::ServerCallbackCall::ScheduleOnDone(bool inline_ondone) {
  __tsan_acquire(&callbacks_outstanding_);
  CallHidden<void, __LINE__>(this, inline_ondone);
}

int gpr_unref(gpr_refcount* r) {
  __tsan_release(r);
  const int last = CallHidden<int, __LINE__>(r);
  if (last != 0) __tsan_acquire(r);
  return last;
}

grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops,
                                      size_t nops, void* tag, void* reserved) {
  __tsan_release(&operations);
  return CallHidden<grpc_call_error, __LINE__>(call, ops, nops, tag, reserved);
}

grpc_event grpc_completion_queue_next(grpc_completion_queue* cq,
                                      gpr_timespec deadline, void* reserved) {
  return Completed(CallHidden<grpc_event, __LINE__>(cq, deadline, reserved));
}

grpc_event grpc_completion_queue_pluck(grpc_completion_queue* cq, void* tag,
                                       gpr_timespec deadline, void* reserved) {
  return Completed(
      CallHidden<grpc_event, __LINE__>(cq, tag, deadline, reserved));
}

void absl::Mutex::Lock() {
  CallHidden<void, __LINE__>(this);
  __tsan_acquire(this);
}

bool absl::Mutex::TryLock() {
  const bool locked = CallHidden<bool, __LINE__>(this);
  if (locked) __tsan_acquire(this);
  return locked;
}

void absl::Mutex::Unlock() {
  __tsan_release(this);
  CallHidden<void, __LINE__>(this);
}

void absl::CondVar::Wait(Mutex* mu) {
  __tsan_release(mu);
  CallHidden<void, __LINE__>(this, mu);
  __tsan_acquire(mu);
}

bool absl::CondVar::WaitWithTimeout(Mutex* mu, Duration timeout) {
  __tsan_release(mu);
  const bool timed_out = CallHidden<bool, __LINE__>(this, mu, timeout);
  __tsan_acquire(mu);
  return timed_out;
}

bool absl::CondVar::WaitWithDeadline(Mutex* mu, Time deadline) {
  __tsan_release(mu);
  const bool timed_out = CallHidden<bool, __LINE__>(this, mu, deadline);
  __tsan_acquire(mu);
  return timed_out;
}
