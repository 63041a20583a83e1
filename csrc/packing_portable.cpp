// Packing on any processor, and the C interface that picks an instruction set.
#include "packing_cpu.h"

using namespace arfuse::packing;

void arfuse::packing::run_portable(const Job& job) { run_job<Core<Scalar>>(job); }

ARFUSE_EXPORT int arfuse_packing_version() { return kVersion; }

// `level` is the widest instruction set allowed: 0 the baseline, 1 AVX2, 2 AVX-512.
ARFUSE_EXPORT void arfuse_run_packing(const Job* job, [[maybe_unused]] int level) {
#ifdef __x86_64__
  if (level == 2 && __builtin_cpu_supports("avx512vbmi2")) return run_avx512(*job);
  if (level && __builtin_cpu_supports("bmi2")) return run_avx2(*job);
#endif
  run_portable(*job);
}
