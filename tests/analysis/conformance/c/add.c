/* An int8 addition that takes everything from op0.h. Prints the number of wrong elements. */
#include <stdio.h>

#include "op0.h"
#include "requantize.h"

int main(void) {
  int wrong_count = 0;
  for (int index = 0; index < OP0_OUTPUT0_SIZE; index++) {
    const int32_t a = (op0_input0[index] - op0_input0_zero_point[0]) * (1 << OP0_LEFT_SHIFT);
    const int32_t b = (op0_input1[index % OP0_INPUT1_SIZE] - op0_input1_zero_point[0]) * (1 << OP0_LEFT_SHIFT);
    const int32_t sum = requantize(a, op0_input0_multiplier[0], op0_input0_shift[0]) +
                        requantize(b, op0_input1_multiplier[0], op0_input1_shift[0]);
    const int32_t y = requantize(sum, op0_multiplier[0], op0_shift[0]) + op0_output0_zero_point[0];
    wrong_count += clamp(y, OP0_ACTIVATION_MIN, OP0_ACTIVATION_MAX) != op0_output0[index];
  }
  printf("%d of %d", wrong_count, OP0_OUTPUT0_SIZE);
  return 0;
}
