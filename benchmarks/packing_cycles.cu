// The packing kernels as a program of their own, for a cycle-level simulator such as GPGPU-Sim.
// Link it with csrc/packing_x86.cpp, against which every result is checked.
//
//   PROGRAM KIND MIB [RANKS]   one allreduce's kernels on fp32 values of that kind
//   PROGRAM check              every kind and dtype, at awkward sizes
//
// A simulator that defines `gpusim_label` is told the name and the bytes of values of each launch.
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "cuda.cu"

extern "C" __attribute__((weak)) void gpusim_label(const char* text, double bytes);
namespace arfuse::packing {
void run_avx2(const Job& job);
}
using namespace arfuse;
using namespace arfuse::packing;
using Bytes = std::vector<uint8_t>;

// sumN is a sum of N values of bf16, as over ranks or micro-batches. zeros is half zeros.
Bytes make(const std::string& kind, int type, uint32_t count, int seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, 1e-3f);
  const int terms = kind.substr(0, 3) == "sum" ? std::stoi(kind.substr(3)) : 1;
  Bytes bytes(count * (type == kFloat ? 4 : 2));
  for (uint32_t i = 0; i < count; ++i) {
    float x = 0;
    for (int term = 0; term < terms; ++term) x += widen(to_bfloat16(normal(random)));
    if (kind == "fp32") x = normal(random);
    if (kind == "fp16") x = widen(to_half(1000 * normal(random)));
    if (kind == "zeros" && random() % 2) x = 0;
    if (kind == "masked") x *= random() % 2;
    if (kind == "wide") x = std::ldexp(x, -int(random() % (i / 64 % 70 + 1)));
    if (type == kFloat)
      reinterpret_cast<float*>(bytes.data())[i] = x;
    else
      reinterpret_cast<uint16_t*>(bytes.data())[i] =
          type == kHalf ? to_half(x).bits : to_bfloat16(x).bits;
  }
  return bytes;
}

template <class T>
T* upload(const T* from, size_t size) {
  void* at = nullptr;
  if (from) cudaMalloc(&at, size), cudaMemcpy(at, from, size, cudaMemcpyHostToDevice);
  return static_cast<T*>(at);
}

// Runs the job on copies that are in no cache, and brings its results back.
void run_on_gpu(const Job& job, const char* label, bool timed) {
  const size_t size = size_t(job.count) * job.item_bytes(),
               out = size_t(job.out_bytes) * job.written();
  Job copy = job;
  copy.result = copy.values = upload(job.values, size);
  copy.inbox = upload(job.inbox, size_t(job.in_bytes) * job.received);
  copy.outbox = upload(job.outbox, out);
  copy.counters = upload(job.counters, 4 * (kFirstCursor + job.slices));
  copy.outcome = upload(job.outcome, sizeof(Outcome));
  if (gpusim_label) gpusim_label(timed ? label : "", size);
  arfuse_run_packing(&copy, 0, nullptr);
  cudaMemcpy(job.values, copy.values, size, cudaMemcpyDeviceToHost);
  cudaMemcpy(job.outcome, copy.outcome, sizeof(Outcome), cudaMemcpyDeviceToHost);
  if (job.outbox) cudaMemcpy(job.outbox, copy.outbox, out, cudaMemcpyDeviceToHost);
}

// Returns rank 0's result. Its jobs run on the GPU if `on_gpu`, and all others on the CPU.
Bytes all_reduce(const std::string& kind, int type, uint32_t count, int ranks, bool on_gpu,
                 bool timed) {
  std::vector<Bytes> values, outboxes;
  std::vector<uint32_t> counters(kFirstCursor + ranks);
  Outcome outcome = {};
  Job base = {};
  base.counters = counters.data(), base.outcome = &outcome, base.count = count, base.type = type;
  base.slices = ranks > 2 ? ranks : 1, base.before = 0.25f, base.after = ranks > 2 ? 4 / 3.f : 1;
  const uint32_t room = base.in_bytes = base.out_bytes = Cutting(base).most_bytes(base);
  const auto run = [&](Kind job_kind, int rank, const Bytes* inbox, uint8_t* outbox,
                       const char* label) {
    Job job = base;
    job.result = job.values = reinterpret_cast<char*>(values[rank].data());
    job.kind = job_kind, job.outbox = outbox, job.own = rank;
    job.slice = job_kind == kDecode ? -1 : ranks > 2 ? rank : job_kind == kEncode ? -1 : 0;
    if (inbox) job.inbox = inbox->data(), job.received = ranks;
    on_gpu && !rank ? run_on_gpu(job, label, timed) : run_avx2(job);
  };
  const auto inbox_of = [&](int slice) {
    Bytes inbox;
    for (const Bytes& out : outboxes)
      inbox.insert(inbox.end(), &out[slice * room], &out[slice * room] + room);
    return inbox;
  };
  for (int rank = 0; rank < ranks; ++rank) {
    values.push_back(make(kind, type, count, rank)),
        outboxes.emplace_back(room * base.slices, 0xaa);
    run(kEncode, rank, nullptr, outboxes[rank].data(), "encode");
  }
  Bytes last = inbox_of(0);
  if (ranks > 2) {
    for (int rank = 0; rank < ranks; ++rank) {
      const Bytes inbox = inbox_of(rank);
      run(kReduce, rank, &inbox, &last[rank * room], "reduce, encode");
    }
  }
  run(ranks > 2 ? kDecode : kReduce, 0, &last, nullptr,
      ranks > 2 ? "decode sums" : "decode and add");
  if (timed) {
    const double bits = 8.0 * room * base.slices / count;
    fprintf(stderr, "%s: %.2f bits a term, %.2f a sum\n", kind.c_str(), bits * outcome.terms_share,
            bits * outcome.sums_share);
  }
  const uint8_t* report = reinterpret_cast<const uint8_t*>(&outcome);
  values[0].insert(values[0].end(), report, report + sizeof outcome);
  return outcome.damaged || outcome.overflowed ? Bytes(on_gpu) : values[0];
}

bool agrees(const std::string& kind, int type, uint32_t count, int ranks, bool timed) {
  const bool same = all_reduce(kind, type, count, ranks, true, timed) ==
                    all_reduce(kind, type, count, ranks, false, false);
  if (!same)
    fprintf(stderr, "WRONG: %s, dtype %d, %u values, %d ranks\n", kind.c_str(), type, count, ranks);
  return same;
}

int main(int argc, char** argv) {
  if (argc > 2)
    return !agrees(argv[1], kFloat, atof(argv[2]) * (1 << 18), argc > 3 ? atoi(argv[3]) : 2, true);
  int passed = 0, all = 0;
  for (const char* kind : {"sum1", "sum4", "sum32", "fp16", "fp32", "zeros", "masked", "wide"}) {
    for (int type : {kFloat, kHalf, kBFloat16}) {
      passed += agrees(kind, type, 1, 3, false) + agrees(kind, type, 2501, 2, false);
      passed += agrees(kind, type, 4100, 3, false), all += 3;
    }
  }
  fprintf(stderr, "%d passed, %d failed\n", passed, all - passed);
  return passed != all;
}
