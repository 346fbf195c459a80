// The GPU's own time stamps, through CUPTI's activity records. CUPTI numbers every call of the runtime and the driver,
// and a record carries the number of the call that launched it, so those numbers are the spans' ids.
#include <cupti_activity.h>
#include <cxxabi.h>
#include <dlfcn.h>

#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "base/error.h"
#include "cuda/cublas.h"
#include "cuda/cuda_backend.h"
#include "cuda/runtime.h"
#include "cuda/shared_library.h"

namespace quire::cuda {
namespace {

constexpr size_t kBufferBytes = 1 << 20;
constexpr int kMostEmptyTakes = 20;
constexpr CUpti_ActivityKind kKinds[] = {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMSET,
                                         CUPTI_ACTIVITY_KIND_MEMCPY};

// Beside cuBLASLt, in the toolkit's extras, and where pip puts it.
std::vector<std::string> cupti_folders() {
  std::vector<std::string> folders;
  if (Dl_info found{}; dladdr(reinterpret_cast<void*>(cublas().create), &found) != 0) {
    folders.push_back(std::filesystem::path(found.dli_fname).parent_path());
  }
  folders.push_back(toolkit_folder() + "/extras/CUPTI/lib64");
  const auto add_python = [&](const char* prefix) {
    if (prefix) folders.push_back(fmt::format("{}/lib/python3*/*-packages/nvidia/cu13/lib", prefix));
  };
  add_python(std::getenv("VIRTUAL_ENV"));
  add_python(std::getenv("CONDA_PREFIX"));
  add_python("/usr/local");
  add_python("/usr");
  return folders;
}

// Without its result, namespaces and parameters.
std::string plain_name(const char* mangled) {
  const std::unique_ptr<char, decltype(&std::free)> full(abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr),
                                                         std::free);
  std::string name = full ? full.get() : mangled;
  for (const std::string_view noise : {"void ", "(anonymous namespace)::", "quire::", "cuda::"}) {
    for (size_t at = 0; (at = name.find(noise, at)) != name.npos;) name.erase(at, noise.size());
  }
  int depth = 0;
  for (size_t at = 0; at < name.size(); ++at) {
    depth += (name[at] == '<') - (name[at] == '>');
    if (name[at] == '(' && depth == 0) name.resize(at);
  }
  return name;
}

// The library, and all that its callbacks share. They have no argument to carry it, and may come until the process
// ends, so there is one and it is never destroyed.
struct Cupti {
  static Cupti& get() {
    static Cupti& cupti = *new Cupti;
    return cupti;
  }

  Cupti() {
    const SharedLibrary library("libcupti.so.13", "--profile needs CUPTI 13",
                                "install it, or add its folder to LD_LIBRARY_PATH", cupti_folders());
    library.find(result_string, "cuptiGetResultString");
    library.find(subscribe, "cuptiSubscribe");
    library.find(unsubscribe, "cuptiUnsubscribe");
    library.find(enable_domain, "cuptiEnableDomain");
    library.find(register_buffers, "cuptiActivityRegisterCallbacks");
    library.find(enable, "cuptiActivityEnable");
    library.find(disable, "cuptiActivityDisable");
    library.find(next_record, "cuptiActivityGetNextRecord");
    library.find(flush, "cuptiActivityFlushAll");
  }

  void check(CUptiResult status, const char* doing) const {
    if (status == CUPTI_SUCCESS) return;
    const char* reason = "an unknown error";
    result_string(status, &reason);
    fail("CUPTI failed while {}: {}", doing, reason);
  }

  // CUPTI's numbers have 32 bits, which a long run outgrows.
  int64_t widen(uint32_t id) const {
    const int64_t near = last_call.load(std::memory_order_relaxed);
    return near + static_cast<int32_t>(id - static_cast<uint32_t>(near));
  }

  template <class Record>
  void add(const Record& record, std::string_view name) {
    if (record.start == 0 || record.end < record.start) return;  // it has no time stamps
    spans.push_back(
        {widen(record.correlationId), static_cast<int64_t>(record.start), static_cast<int64_t>(record.end), name});
  }

  void add(const CUpti_Activity* record) {
    if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
      add(*reinterpret_cast<const CUpti_ActivityMemset4*>(record), "memset");
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
      add(*reinterpret_cast<const CUpti_ActivityMemcpy6*>(record), "memcpy");
    } else if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
      const auto& kernel = *reinterpret_cast<const CUpti_ActivityKernel10*>(record);
      const char* mangled = kernel.name ? kernel.name : "kernel";
      auto known = names.find(std::string_view(mangled));
      if (known == names.end()) known = names.emplace(mangled, plain_name(mangled)).first;
      add(kernel, known->second);
    }
  }

  decltype(&cuptiGetResultString) result_string;
  decltype(&cuptiSubscribe) subscribe;
  decltype(&cuptiUnsubscribe) unsubscribe;
  decltype(&cuptiEnableDomain) enable_domain;
  decltype(&cuptiActivityRegisterCallbacks) register_buffers;
  decltype(&cuptiActivityEnable) enable;
  decltype(&cuptiActivityDisable) disable;
  decltype(&cuptiActivityGetNextRecord) next_record;
  decltype(&cuptiActivityFlushAll) flush;

  std::atomic<int64_t> last_call = 0;
  std::mutex mutex;  // for these two
  std::vector<Span> spans;
  std::map<std::string, std::string, std::less<>> names;
};

void on_call(void* /*user*/, CUpti_CallbackDomain /*domain*/, CUpti_CallbackId /*function*/, const void* data) {
  const uint32_t number = static_cast<const CUpti_CallbackData*>(data)->correlationId;
  Cupti& cupti = Cupti::get();
  const int64_t id = cupti.widen(number);
  if (number != 0 && id > cupti.last_call) cupti.last_call.store(id, std::memory_order_relaxed);
}

void on_buffer_wanted(uint8_t** buffer, size_t* bytes, size_t* most_records) {
  *buffer = static_cast<uint8_t*>(std::malloc(kBufferBytes));
  *bytes = *buffer ? kBufferBytes : 0;
  *most_records = 0;  // no limit
}

void on_buffer_full(CUcontext /*context*/, uint32_t /*stream*/, uint8_t* buffer, size_t /*bytes*/, size_t used) {
  Cupti& cupti = Cupti::get();
  const std::lock_guard lock(cupti.mutex);
  CUpti_Activity* record = nullptr;
  while (used > 0 && cupti.next_record(buffer, used, &record) == CUPTI_SUCCESS) cupti.add(record);
  std::free(buffer);
}

double attribute(cudaDeviceAttr which) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, 0), "asking for the GPU's rates");
  return value;
}

// Of one multiprocessor in one cycle, in dense 16-bit products.
int flops_per_cycle(int capability) {
  if (capability == 80) return 2048;
  if (capability / 10 == 9) return 4096;
  return capability / 10 == 10 ? 8192 : 1024;
}

class CuptiTracer final : public Tracer {
 public:
  explicit CuptiTracer(const DeviceInfo& gpu) {
    rates_.bytes = 2e3 * attribute(cudaDevAttrMemoryClockRate) * attribute(cudaDevAttrGlobalMemoryBusWidth) / 8;
    rates_.flops = 1e3 * attribute(cudaDevAttrClockRate) * gpu.processors * flops_per_cycle(gpu.capability);
    rates_.fp8_flops = rates_.flops * (gpu.capability >= 89 ? 2 : 1);
    rates_.source = "peaks at the highest clocks";

    cupti_.check(cupti_.subscribe(&subscriber_, on_call, nullptr), "attaching, which only one profiler can");
    for (const CUpti_CallbackDomain domain : {CUPTI_CB_DOMAIN_RUNTIME_API, CUPTI_CB_DOMAIN_DRIVER_API}) {
      cupti_.check(cupti_.enable_domain(1, subscriber_, domain), "asking for calls");
    }
    cupti_.check(cupti_.register_buffers(on_buffer_wanted, on_buffer_full), "offering buffers");
    for (const CUpti_ActivityKind kind : kKinds) cupti_.check(cupti_.enable(kind), "asking for records");
    check(cudaDeviceSynchronize(), "starting to trace");
    if (cupti_.last_call == 0) fail("CUPTI does not report CUDA's calls: check that it matches the driver");
  }

  ~CuptiTracer() override {
    for (const CUpti_ActivityKind kind : kKinds) cupti_.disable(kind);
    cupti_.flush(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    cupti_.unsubscribe(subscriber_);
  }

  Rates rates() const override { return rates_; }

  void run(FunctionRef<void()> enqueue) override { enqueue(); }
  int64_t last_id() const override { return cupti_.last_call; }

  std::vector<Span> take(bool all) override {
    if (all) {
      cudaDeviceSynchronize();  // if it fails, the engine has said why, and the steps before still count
      cupti_.check(cupti_.flush(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED), "fetching the last records");
    } else if (empty_takes_ % kMostEmptyTakes == kMostEmptyTakes - 1) {
      cupti_.flush(0);  // CUPTI hands over full buffers unasked, but does not promise when
    }
    const std::lock_guard lock(cupti_.mutex);
    empty_takes_ = cupti_.spans.empty() ? empty_takes_ + 1 : 0;
    return std::exchange(cupti_.spans, {});
  }

 private:
  Cupti& cupti_ = Cupti::get();
  CUpti_SubscriberHandle subscriber_ = nullptr;
  Rates rates_;
  int64_t empty_takes_ = 0;  // in a row
};

}  // namespace

std::unique_ptr<Tracer> make_tracer(const DeviceInfo& gpu) { return std::make_unique<CuptiTracer>(gpu); }

}  // namespace quire::cuda
