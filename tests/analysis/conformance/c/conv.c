/* An int8 convolution that takes everything from op0.h. Prints the number of wrong elements. */
#include <stdio.h>

#include "op0.h"
#include "requantize.h"

static int32_t accumulate(int row, int column, int filter) {
  const int height = op0_input0_shape[1], width = op0_input0_shape[2], depth = op0_input0_shape[3];
  const int8_t *weight = op0_input1 + filter * (OP0_INPUT1_SIZE / op0_input1_shape[0]);
  int32_t accumulator = op0_input2[filter];
  for (int i = 0; i < op0_window_size[0]; i++) {
    for (int j = 0; j < op0_window_size[1]; j++, weight += depth) {
      const int y = row * OP0_ATTRIBUTE_STRIDE_H + i * op0_dilations[0] - op0_padding_before[0];
      const int x = column * OP0_ATTRIBUTE_STRIDE_W + j * op0_dilations[1] - op0_padding_before[1];
      if (y < 0 || y >= height || x < 0 || x >= width) continue;
      for (int c = 0; c < depth; c++) {
        accumulator += (op0_input0[(y * width + x) * depth + c] - op0_input0_zero_point[0]) * weight[c];
      }
    }
  }
  return accumulator;
}

int main(void) {
  const int width = op0_output0_shape[2], depth = op0_output0_shape[3];
  int wrong_count = 0;
  for (int index = 0; index < OP0_OUTPUT0_SIZE; index++) {
    const int filter = index % depth;
    const int32_t accumulator = accumulate(index / depth / width, index / depth % width, filter);
    const int32_t y = requantize(accumulator, op0_multiplier[filter], op0_shift[filter]) + op0_output0_zero_point[0];
    wrong_count += clamp(y, OP0_ACTIVATION_MIN, OP0_ACTIVATION_MAX) != op0_output0[index];
  }
  printf("%d of %d", wrong_count, OP0_OUTPUT0_SIZE);
  return 0;
}
