/* Firmware in miniature: an int8 convolution that dumps its output to y0.bin.
 * layer.h comes from `refkern extract --format c`. */
#include <stdio.h>

#include "layer.h"

#ifndef PADDING_VALUE
#define PADDING_VALUE 0 /* The bug: real zero is the input's zero point, not the integer 0. */
#endif

static int32_t accumulate(int row, int column, int filter) {
  const int height = layer_input0_shape[1], width = layer_input0_shape[2], depth = layer_input0_shape[3];
  const int8_t *weight = layer_input1 + filter * (LAYER_INPUT1_SIZE / layer_input1_shape[0]);
  int32_t accumulator = layer_input2[filter];
  for (int i = 0; i < layer_window_size[0]; i++) {
    for (int j = 0; j < layer_window_size[1]; j++) {
      const int y = row * layer_strides[0] + i - layer_padding_before[0];
      const int x = column * layer_strides[1] + j - layer_padding_before[1];
      const int is_inside = y >= 0 && y < height && x >= 0 && x < width;
      for (int c = 0; c < depth; c++) {
        const int32_t value = is_inside ? layer_input0[(y * width + x) * depth + c] : PADDING_VALUE;
        accumulator += (value - layer_input0_zero_point[0]) * *weight++;
      }
    }
  }
  return accumulator;
}

int main(void) {
  const int width = layer_output0_shape[2], depth = layer_output0_shape[3];
  int8_t output[LAYER_OUTPUT0_SIZE];
  for (int index = 0; index < LAYER_OUTPUT0_SIZE; index++) {
    const int filter = index % depth, shift = 31 - layer_shift[filter];
    const int64_t product = (int64_t)accumulate(index / depth / width, index / depth % width, filter) * layer_multiplier[filter];
    const int64_t y = ((product + ((int64_t)1 << (shift - 1))) >> shift) + layer_output0_zero_point[0];
    output[index] = y < LAYER_ACTIVATION_MIN ? LAYER_ACTIVATION_MIN : y > LAYER_ACTIVATION_MAX ? LAYER_ACTIVATION_MAX : y;
  }
  FILE *file = fopen("y0.bin", "wb");
  return !file || fwrite(output, sizeof output, 1, file) != 1 || fclose(file);
}
