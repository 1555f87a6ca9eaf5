// Windows that keep channels apart: pools, and depthwise convolutions of any geometry.
#pragma once

#include "launch.cuh"
#include "reducers.cuh"
#include "sources.cuh"

template <class Reducer, class T>
struct Pooling {
  using Total = T;
  T identity;

  template <class Pixel, int N>
  GQ_DEVICE void take(T (&totals)[N], const Location<Pixel>& pixel, i32, i32) const {
    const auto values = pixel.template read<N>();
#pragma unroll
    for (int e = 0; e < N; ++e) {
      totals[e] = pixel.valid ? Reducer::combine(totals[e], T(values[e])) : totals[e];
    }
  }
};

// Filters are stored as (tap, channel), and the padding's values after them as one more tap.
template <class T>
struct Filtering {
  using Total = T;
  static constexpr T identity = 0;
  const T* filters;
  i32 channels, taps;

  template <class Pixel, int N>
  GQ_DEVICE void take(T (&totals)[N], const Location<Pixel>& pixel, i32 tap, i32 channel) const {
    Run<T, N> weights, fill;
    weights.template read<N, true>(0, filters + tap * channels + channel);
    fill.template read<N, true>(0, filters + taps * channels + channel);
    const auto values = pixel.template read<N>();
#pragma unroll
    for (int e = 0; e < N; ++e) {
      const T value = pixel.valid ? T(values[e]) : fill[e];
      if constexpr (is_float<T>) {
        totals[e] = fmaf(value, weights[e], totals[e]);
      } else {
        totals[e] += value * weights[e];
      }
    }
  }
};

// A thread computes one run of channels of one output pixel. The run divides the channels.
template <class Pixel, class Operation, class Epilogue, int Height, int Width>
struct ChannelWindows {
  static constexpr int RUN = Epilogue::RUN;
  Upcoming upcoming;
  const Pixel* image;
  Operation operation;
  Epilogue epilogue;
  Geometry geometry;
  Divisor runs;

  GQ_DEVICE void run() const {
    i32 pixel = upcoming.block() * blockDim.x + threadIdx.x;
    const i32 channel = runs.take(pixel) * RUN;
    await_inputs(upcoming);
    if (pixel >= epilogue.rows) return;

    typename Operation::Total totals[RUN];
#pragma unroll
    for (int e = 0; e < RUN; ++e) totals[e] = operation.identity;
    // A small window's size is compiled in, which puts all its loads in flight at once.
    const i32 height = Height ? Height : geometry.size.y, width = Width ? Width : geometry.size.x;
    const auto corner = geometry.corner(pixel);
#pragma unroll
    for (i32 i = 0; i < height; ++i) {
#pragma unroll
      for (i32 j = 0; j < width; ++j) {
        const i32 y = i * geometry.dilation.y, x = j * geometry.dilation.x;
        const i32 offset = (corner.pixel + y * geometry.image.x + x) * epilogue.columns + channel;
        const Location<Pixel> tap{image + offset, geometry.contains(corner.y + y, corner.x + x)};
        operation.take(totals, tap, i * width + j, channel);
      }
    }
    finish_run(epilogue, epilogue.cursor(0, pixel, channel), totals);
  }
};
