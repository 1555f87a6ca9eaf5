// Where TMA finds the operands of a product. `start` gives a reader of one tile's rows, and each
// call of its `load` fetches their next Depth bytes.
#pragma once

#include "operands.cuh"
#include "ptx_hopper.cuh"

// A tensor of (depth, row, inner batch, outer batch). A batch axis of size 1 broadcasts.
template <class T, int Depth>
struct TiledSource {
  using Element = T;
  static constexpr int TAPS = 1;
  ptx::TensorMap map;
  Divisor inner;
  i32 last_inner, last_outer;

  struct Reader {
    const ptx::TensorMap& map;
    i32 byte, row, inner, outer;

    GQ_DEVICE void load(u8* stage, u64* barrier) {
      ptx::tma_load(stage, map, barrier, byte, row, inner, outer);
      byte += Depth;
    }
  };

  GQ_DEVICE Reader start(i32 batch, i32 row) const {
    const i32 within = inner.take(batch);
    return {map, 0, row, min(within, last_inner), min(batch, last_outer)};
  }

  GQ_DEVICE i32 tap_row(int) const { return 0; }
};

// One spatial axis of a convolution.
struct Slide {
  Divisor windows;
  i32 stride, before, dilation;

  // Takes this axis off a flat index of windows, and returns where that window starts.
  GQ_DEVICE i32 corner(i32& index) const { return windows.take(index) * stride - before; }
};

// The windows of an NHWC image, tap by tap and within a tap by channel. The batch is the group.
template <class T, int Depth>
struct WindowSource {
  using Element = T;
  static constexpr int TAPS = 1;
  ptx::TensorMap map;
  Slide across, down;
  i32 filter_width, channels;

  struct Reader {
    const WindowSource& source;
    i32 first_channel, x, y, image;
    i32 channel = 0, tap_x = 0, tap_y = 0;

    GQ_DEVICE void load(u8* stage, u64* barrier) {
      ptx::tma_load_windows(stage, source.map, barrier, first_channel + channel, x, y, image,
                            tap_x * source.across.dilation, tap_y * source.down.dilation);
      channel += Depth;
      if (channel < source.channels) return;
      channel = 0;
      if (++tap_x < source.filter_width) return;
      tap_x = 0;
      ++tap_y;
    }
  };

  GQ_DEVICE Reader start(i32 group, i32 row) const {
    const i32 x = across.corner(row), y = down.corner(row);
    return {*this, group * channels, x, y, row};
  }

  GQ_DEVICE i32 tap_row(int) const { return 0; }
};

// The same for a stride of 1, with each pixel loaded once rather than once a tap.
//
// Rows count the pixels of the padded images, so a tap is a fixed number of rows further on, and a
// stage holds a tile's rows and those up to its last tap. `Unpadded` drops the rows in the padding.
template <class T, int Depth, int Height, int Width>
struct PatchSource : WindowSource<T, Depth> {
  static constexpr int TAPS = Height * Width;

  GQ_DEVICE i32 tap_row(int tap) const {
    const Slide &across = this->across, &down = this->down;
    return tap / Width * down.dilation * across.windows.value + tap % Width * across.dilation;
  }
};

template <class Epilogue>
struct Unpadded : Epilogue {
  alignas(8) Divisor padded_width;  // never in the padding at the end of the base
  Divisor padded_height;
  i32 width, height;

  GQ_DEVICE typename Epilogue::Cursor cursor(i32 batch, i32 row, i32 column) const {
    const i32 x = padded_width.take(row), y = padded_height.take(row);
    const bool real = x < width && y < height;
    return Epilogue::cursor(batch, real ? (row * height + y) * width + x : this->rows, column);
  }
};
