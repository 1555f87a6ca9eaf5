// The operands of a product, each seen as a batch of matrices with the summed axis as its depth.
//
// A source splits an element's address into a Row and a Depth, so that loops hoist either one:
//   source.locate(source.row(batch, i), source.depth(k))
#pragma once

#include "operands.cuh"

// Where an element is. One that is not `valid` counts as zero and must not be read.
template <class T>
struct Location {
  const T* address;
  bool valid;

  // Width elements from here on.
  template <int Width>
  GQ_DEVICE Run<T, Width> read() const {
    Run<T, Width> run = {};
    if (valid) run.template read<Width>(0, address);
    return run;
  }
};

// Width elements along the depth are adjacent and aligned. Weights are Constant.
template <class T, int Width, bool Constant>
struct Matrix {
  using Element = T;
  static constexpr int WIDTH = Width;
  static constexpr bool CONSTANT = Constant, OVERLAPS = false;
  const T* data;
  i32 origin, rows, length, row_stride, depth_stride, outer_stride, inner_stride;
  Divisor inner_batches;

  // A row is its offset. Past the last it is negative, and keeps even an unread address aligned.
  using Row = i32;
  static constexpr Row NO_ROW = -16;
  using Depth = i32;

  GQ_DEVICE Row row(i32 batch, i32 index) const {
    const i32 inner = inner_batches.take(batch);
    const i32 start = origin + batch * outer_stride + inner * inner_stride;
    return index < rows ? start + index * row_stride : NO_ROW;
  }

  GQ_DEVICE Depth depth(i32 k) const { return k; }

  GQ_DEVICE Location<T> locate(Row row, Depth k) const {
    return {data + (row + (Width > 1 ? k : k * depth_stride)), row >= 0 && k < length};
  }
};

// 8-bit weights as they are packed: a row for each output channel, padded with zeros.
using Weights = Matrix<i8, 16, true>;

struct Extent {
  i32 y, x;
};

// A window that slides over NHWC images.
struct Geometry {
  Extent image, size, strides, before, dilation;
  Divisor output_height, output_width;

  // The top left of an output pixel's window, and that place as a count of input pixels.
  struct Corner {
    i32 y, x, pixel;
  };

  GQ_DEVICE Corner corner(i32 output_pixel) const {
    const i32 x = output_width.take(output_pixel) * strides.x - before.x;
    const i32 y = output_height.take(output_pixel) * strides.y - before.y;
    return {y, x, (output_pixel * image.y + y) * image.x + x};
  }

  GQ_DEVICE bool contains(i32 y, i32 x) const { return u32(y) < image.y && u32(x) < image.x; }
};

// The windows of a convolution, one to a row, with depth (y, x, channel). The batch is the group.
// If Filled, padding is read from `fill`, which has a value for each channel.
template <class T, int Width, bool Filled>
struct Windows {
  using Element = T;
  static constexpr int WIDTH = Width;
  static constexpr bool CONSTANT = false, OVERLAPS = true;  // rows share elements
  static constexpr i32 FAR_OUTSIDE = -(1 << 30);
  const T* data;
  const T* fill;
  i32 origin, rows, length, channels;
  Divisor group_channels, window_width;
  Geometry geometry;

  struct Row {
    i32 y, x, offset, first_channel;
  };

  struct Depth {
    i32 y, x, offset, channel;
  };

  GQ_DEVICE Row row(i32 group, i32 index) const {
    const auto [y, x, pixel] = geometry.corner(index);
    const i32 first = group * group_channels.value;
    return {index < rows ? y : FAR_OUTSIDE, x, origin + pixel * channels + first, first};
  }

  GQ_DEVICE Depth depth(i32 k) const {
    i32 tap = k;
    const i32 channel = group_channels.take(tap);
    const i32 x = window_width.take(tap) * geometry.dilation.x, y = tap * geometry.dilation.y;
    return {k < length ? y : FAR_OUTSIDE, x, (y * geometry.image.x + x) * channels + channel,
            channel};
  }

  GQ_DEVICE Location<T> locate(const Row& row, const Depth& depth) const {
    const bool inside = geometry.contains(row.y + depth.y, row.x + depth.x);
    const T* address = data + (row.offset + depth.offset);
    if (Filled) return {inside ? address : fill + (row.first_channel + depth.channel), true};
    return {address, inside};
  }
};

// The four bytes from depth `k` on, from a source of any width.
template <class Source>
GQ_DEVICE u32 read_word(const Source& source, const typename Source::Row& row, i32 k) {
  constexpr int WIDTH = Source::WIDTH < 4 ? Source::WIDTH : 4;
  u32 word = 0;
#pragma unroll
  for (int i = 0; i < 4; i += WIDTH) {
    word |= source.locate(row, source.depth(k + i)).template read<WIDTH>().words[0] << 8 * i;
  }
  return word;
}

// Turns four words, the rows of a 4x4 matrix of bytes, into its columns.
GQ_DEVICE void transpose_bytes(u32 (&words)[4]) {
  const u32 low01 = __byte_perm(words[0], words[1], 0x5140);
  const u32 high01 = __byte_perm(words[0], words[1], 0x7362);
  const u32 low23 = __byte_perm(words[2], words[3], 0x5140);
  const u32 high23 = __byte_perm(words[2], words[3], 0x7362);
  words[0] = __byte_perm(low01, low23, 0x5410);
  words[1] = __byte_perm(low01, low23, 0x7632);
  words[2] = __byte_perm(high01, high23, 0x5410);
  words[3] = __byte_perm(high01, high23, 0x7632);
}
