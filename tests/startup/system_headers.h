// The system's headers that every CPU kernel includes, which economies.py precompiles. <omp.h> is the first.
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#ifdef __AVX2__
#include <immintrin.h>
#elif defined(WITH_NEON)
#include <arm_neon.h>
#endif
