// 8-bit depthwise convolution. Four pixels of four channels are transposed in registers, so that
// one dp4a covers four taps of a filter's row.
#pragma once

#include "launch.cuh"
#include "sources.cuh"

// One thread's share: Tall x Wide output pixels of four channels.
template <class Pixel, int Height, int Width, int StrideY, int StrideX, int Tall, int Wide>
struct DepthwisePatch {
  static constexpr int TALL = Tall, WIDE = Wide, STRIDE_Y = StrideY, STRIDE_X = StrideX;
  static constexpr int HEIGHT = Height, WIDTH = Width, FILTER_QUADS = (Width + 3) / 4;
  static constexpr int ROWS = (Tall - 1) * StrideY + Height, SPAN = (Wide - 1) * StrideX + Width;
  static constexpr int QUADS = (SPAN + 3) / 4;
  Run<u32, 4> filters[Height][FILTER_QUADS];

  // `packed` is (filter row, quad of taps, channel) in words, then a byte of fill for each channel.
  GQ_DEVICE DepthwisePatch(const u32* packed, i32 channels, i32 channel) {
#pragma unroll
    for (int i = 0; i < Height * FILTER_QUADS; ++i) {
      filters[i / FILTER_QUADS][i % FILTER_QUADS].template read<4, true>(
          0, packed + i * channels + channel);
    }
  }

  GQ_DEVICE static u32 fill_at(const u32* packed, i32 channels, i32 channel) {
    return ptx::load_constant(packed + Height * FILTER_QUADS * channels + u32(channel) / 4);
  }

  // read(y, x) gives an input pixel's word, and finish(y, x, sums) takes an output pixel.
  template <class Read, class Finish>
  GQ_DEVICE void convolve(Read read, Finish finish) const {
    // Every load comes before the first store, which the compiler could not move them past.
    u32 quads[ROWS][QUADS][4];
#pragma unroll
    for (int y = 0; y < ROWS; ++y) {
#pragma unroll
      for (int x = 0; x < 4 * QUADS; ++x) quads[y][x / 4][x % 4] = x < SPAN ? read(y, x) : 0;
    }
#pragma unroll
    for (int i = 0; i < ROWS * QUADS; ++i) transpose_bytes(quads[i / QUADS][i % QUADS]);
#pragma unroll
    for (int i = 0; i < Tall * Wide; ++i) {
      const int y = i % Tall, x = i / Tall;
      i32 sums[4] = {};
#pragma unroll
      for (int row = 0; row < Height; ++row)
        add_row(quads[y * StrideY + row], x * StrideX, row, sums);
      finish(y, x, sums);
    }
  }

  GQ_DEVICE void add_row(const u32 (&quads)[QUADS][4], int start, int row, i32 (&sums)[4]) const {
#pragma unroll
    for (int i = 0; i < FILTER_QUADS * 4; ++i) {
      const int quad = start / 4 + i / 4, channel = i % 4, shift = start % 4 * 8;
      const int taps = Width - i / 4 * 4;
      u32 pixels = quads[quad][channel], weights = filters[row][i / 4][channel];
      if (start % 4 + taps <= 4) {
        weights <<= shift;  // shared by every output row, so cheaper than moving the pixels
      } else if (shift) {
        pixels = __funnelshift_r(pixels, quads[quad + 1 < QUADS ? quad + 1 : quad][channel], shift);
      }
      sums[channel] = ptx::dp4a<Pixel, i8>(pixels, weights, sums[channel]);
    }
  }
};

// Neighbouring threads take neighbouring channels, so a warp's loads and stores are contiguous.
template <class Patch, class Epilogue>
struct Depthwise {
  Upcoming upcoming;
  const u8* image;
  const u32* packed;
  Epilogue epilogue;
  Geometry geometry;
  Divisor words, patches_across, patches_down;
  i32 images;

  GQ_DEVICE void run() const {
    i32 index = upcoming.block() * blockDim.x + threadIdx.x;
    const i32 channel = words.take(index) * 4, channels = epilogue.columns;
    const i32 left = patches_across.take(index) * Patch::WIDE;
    const i32 top = patches_down.take(index) * Patch::TALL;
    const Patch patch(packed, channels, channel);
    const u32 fill = Patch::fill_at(packed, channels, channel);
    if (!Epilogue::COLUMNS_ARE_CONSTANT) await_inputs(upcoming);
    const auto columns = epilogue.load_columns(epilogue.cursor(0, 0, channel));
    if (Epilogue::COLUMNS_ARE_CONSTANT) await_inputs(upcoming);
    if (index >= images) return;

    const i32 y0 = top * Patch::STRIDE_Y - geometry.before.y;
    const i32 x0 = left * Patch::STRIDE_X - geometry.before.x;
    const i32 corner =
        ((index * geometry.image.y + y0) * geometry.image.x + x0) * channels + channel;
    const i32 height = geometry.output_height.value, width = geometry.output_width.value;
    const i32 first = (index * height + top) * width + left;
    patch.convolve(
        [&](int y, int x) {
          const u8* pixel = image + (corner + (y * geometry.image.x + x) * channels);
          return geometry.contains(y0 + y, x0 + x) ? *reinterpret_cast<const u32*>(pixel) : fill;
        },
        [&](int y, int x, const i32* sums) {
          auto at = epilogue.cursor(0, first + y * width + x, channel);
          at.inside = top + y < height && left + x < width;
          epilogue.store(at, epilogue.compute(columns, epilogue.load_elements(at), sums));
        });
  }
};
