#include <stdint.h>

/* x * multiplier * 2^(shift - 31): a rounding high multiplication, then a shift with ties away from zero. */
static inline int32_t requantize(int32_t x, int32_t multiplier, int shift) {
  const int right_shift = shift < 0 ? -shift : 0;
  const int64_t product = (int64_t)x * (1 << (shift + right_shift)) * multiplier;
  const int64_t high = (product + (1 << 30)) >> 31, half = ((int64_t)1 << right_shift) / 2;
  return (int32_t)(high < 0 ? -((half - high) >> right_shift) : (high + half) >> right_shift);
}

static inline int32_t clamp(int32_t x, int32_t low, int32_t high) { return x < low ? low : x > high ? high : x; }
