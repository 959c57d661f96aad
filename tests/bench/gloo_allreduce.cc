// One member of a Gloo all-reduce over loopback TCP, for allreduce.py. Gloo has only a C++ interface.
//
//   gloo-allreduce RANK MEMBERS FOLDER SECONDS BYTES...
//
// For each size, rank 0 prints the median time in microseconds of the faster of Gloo's two algorithms.
#include <gloo/allreduce.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <stdexcept>
#include <vector>

namespace {

using Algorithm = gloo::AllreduceOptions::Algorithm;
using Context = std::shared_ptr<gloo::Context>;

// In place, as PyTorch calls it. Returns the microseconds that it took.
double sum(const Context &context, Algorithm algorithm, std::vector<float> &values) {
  auto start = std::chrono::steady_clock::now();
  gloo::AllreduceOptions options(context);
  options.setAlgorithm(algorithm);
  options.setOutput(values.data(), values.size());
  options.setReduceFunction(
      static_cast<void (*)(void *, const void *, const void *, size_t)>(gloo::sum<float>));
  gloo::allreduce(options);
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

double median_time(const Context &context, Algorithm algorithm, size_t count, double seconds) {
  std::vector<float> values(count, 1), times;
  sum(context, algorithm, values);
  if (std::count(values.begin(), values.end(), context->size) != static_cast<ptrdiff_t>(count))
    throw std::runtime_error("the sum is wrong");
  // Between batches the members agree on whether time is up.
  std::vector<float> stop(1, 0);
  for (double total = 0; stop[0] == 0; sum(context, Algorithm::RING, stop)) {
    std::fill(values.begin(), values.end(), 1);
    for (int i = 0; i < 20; i++) {
      times.push_back(static_cast<float>(sum(context, algorithm, values)));
      total += times.back();
    }
    stop[0] = total > seconds * 1e6;
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

}  // namespace

int main(int argc, char **argv) {
  if (argc < 6) return 2;
  auto device = gloo::transport::tcp::CreateDevice("127.0.0.1");
  auto context = std::make_shared<gloo::rendezvous::Context>(std::stoi(argv[1]), std::stoi(argv[2]));
  gloo::rendezvous::FileStore store(argv[3]);
  context->connectFullMesh(store, device);
  for (int i = 5; i < argc; i++) {
    size_t count = std::stoul(argv[i]) / sizeof(float);
    double ring = median_time(context, Algorithm::RING, count, std::stod(argv[4]));
    double cube = median_time(context, Algorithm::BCUBE, count, std::stod(argv[4]));
    if (context->rank == 0) std::printf("%f\n", std::min(ring, cube));
  }
  std::fflush(stdout);
  // Nobody leaves while another still reads.
  std::vector<float> last(1);
  try {
    sum(context, Algorithm::RING, last);
  } catch (const gloo::IoException &) {
  }
}
