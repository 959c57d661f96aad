#include <absl/synchronization/mutex.h>
#include <pthread.h>

#include <cstring>

// gRPC has logged through Abseil since about the release that added this header.
#if __has_include(<grpc/credentials.h>)
#define LOGS_THROUGH_ABSEIL
#include <absl/log/globals.h>
#include <absl/log/internal/globals.h>
#include <absl/log/log_sink_registry.h>
#else
#include <grpc/support/log.h>
#endif

extern "C" {
#include "common/rpc/library.h"
}

#ifdef LOGS_THROUGH_ABSEIL

namespace {
class log_sink : public absl::LogSink {
  void Send(const absl::LogEntry &entry) override {
    absl::string_view text = entry.text_message();
    pd_rpc_log_for_library(entry.log_severity() >= absl::LogSeverity::kError, text.data(), text.size());
  }
};
}  // namespace

static void redirect_log() {
  // absl::InitializeLog would abort a program that also calls it. Without either, all goes to stderr too.
  absl::log_internal::SetInitialized();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kError);  // GRPC_VERBOSITY can lower it later.
  absl::AddLogSink(new log_sink);
}

#else

static void redirect_log() {
  gpr_set_log_function([](gpr_log_func_args *entry) {
    pd_rpc_log_for_library(entry->severity == GPR_LOG_SEVERITY_ERROR, entry->message, strlen(entry->message));
  });
}

#endif

static void configure() {
  redirect_log();
  // Debian builds Abseil with this debugging aid on, which records the order of all of gRPC's locks.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
}

void pd_rpc_configure_library() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, configure);
}
